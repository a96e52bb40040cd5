package term

import "sort"

// deriver takes one derivative.
type deriver struct {
	*Table
	// symbol is a byte, or firstToken and a token's id.
	symbol int
	// All bytes from low to high have the same derivative, as far as it has been taken.
	low, high int
	// forgetful says that a Distinct term need not keep its text, and unsure that the result would then be a guess.
	forgetful, unsure bool
	touched           []*Term
}

const firstToken = 256

func (d *deriver) run(e *Term) *Term {
	d.low, d.high = 0, 255
	defer func() {
		for _, e := range d.touched {
			e.derivedBy, e.derived = nil, nil
		}
	}()
	return d.derive(e)
}

// After returns what may follow a text.
func (t *Table) After(e *Term, text string) *Term {
	for i := 0; i < len(text) && e != Nothing; i++ {
		e = (&deriver{Table: t, symbol: int(text[i])}).run(e)
	}
	return e
}

// AfterToken returns what may follow a token that a Token term takes.
func (t *Table) AfterToken(e *Term, id int32) *Term {
	return (&deriver{Table: t, symbol: firstToken + int(id)}).run(e)
}

// Transition is an edge of the automaton whose states are terms.
type Transition struct {
	// Each byte from Low to High leads to Next.
	Low, High int
	Next      *Term
	// Unsure says that only After can tell what follows.
	Unsure bool
}

// Step is After for one byte, made for trying many texts. It forgets the text of a Distinct term, so that those texts
// share their states, at the price of being unsure of the next such term.
func (t *Table) Step(e *Term, c byte) Transition {
	d := &deriver{Table: t, symbol: int(c), forgetful: true}
	next := d.run(e)
	return Transition{d.low, d.high, next, d.unsure}
}

// within reports whether the symbol is in a range, and narrows the bytes that behave like it.
func (d *deriver) within(low, high byte) bool {
	switch {
	case d.symbol < int(low):
		d.high = min(d.high, int(low)-1)
		return false
	case d.symbol > int(high):
		d.low = max(d.low, int(high)+1)
		return false
	}
	d.low, d.high = max(d.low, int(low)), min(d.high, int(high))
	return true
}

func (d *deriver) derive(e *Term) *Term {
	d.Meter.Spend(1)
	switch e.kind {
	case kindNothing, kindEmpty:
		return Nothing
	case kindText:
		if d.within(e.text[0], e.text[0]) {
			return d.Text(e.text[1:])
		}
		return Nothing
	case kindSwitch:
		return d.branch(e.branches)
	case kindTokens:
		if e.detail.(*Tokens).IDs.Has(rune(d.symbol - firstToken)) {
			return Empty
		}
		return Nothing
	}
	if e.derivedBy != d {
		d.Meter.Enter()
		derived := d.deriveParts(e)
		d.Meter.Leave()
		e.derivedBy, e.derived = d, derived
		d.touched = append(d.touched, e)
	}
	return e.derived
}

func (d *deriver) branch(branches []branch) *Term {
	i := sort.Search(len(branches), func(i int) bool { return int(branches[i].high) >= d.symbol })
	if i > 0 {
		d.low = max(d.low, int(branches[i-1].high)+1)
	}
	if i < len(branches) && d.within(branches[i].low, branches[i].high) {
		return branches[i].next
	}
	return Nothing
}

func (d *deriver) deriveParts(e *Term) *Term {
	switch e.kind {
	case kindRule:
		return d.derive(e.a)
	case kindLazy:
		return d.derive(d.expand(e))
	case kindDistinct:
		return d.deriveDistinct(e)
	case kindCat:
		taken := d.Cat(d.derive(e.a), e.b)
		if !e.a.nullable {
			return taken
		}
		return d.Or(taken, d.derive(e.b))
	case kindRepeat:
		first := d.derive(e.a)
		if first == Nothing {
			return Nothing
		}
		most := int(e.max)
		if most != Unbounded {
			most--
		}
		return d.Cat(first, d.Repeat(e.a, max(int(e.min)-1, 0), most))
	}
	var choices []*Term
	for _, sub := range e.subs {
		if left := d.derive(sub); left != Nothing {
			choices = append(choices, left)
		}
	}
	return d.Or(choices...)
}

// Continues reports whether anything may follow but the end of the text.
func (t *Table) Continues(e *Term) bool {
	for c := 0; c < 256; {
		step := t.Step(e, byte(c))
		if step.Next != Nothing || step.Unsure {
			return true
		}
		c = step.High + 1
	}
	return t.FirstTokens(e) != nil
}
