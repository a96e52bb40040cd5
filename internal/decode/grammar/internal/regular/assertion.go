package regular

// side is what an assertion can tell of the character before or after it.
type side uint8

const (
	sideEdge side = iota // the start or the end of the text
	sideNewline
	sideWord
	sideDisputed // a word character to Python, and not to JavaScript
	sideOther
	sides

	allSides = 1<<sides - 1
)

func sideOf(r rune) side {
	switch {
	case r == '\n':
		return sideNewline
	case word.narrow.Has(r):
		return sideWord
	case word.wide().Has(r):
		return sideDisputed
	}
	return sideOther
}

// assertion has a bit for each pair of sides between which it holds.
type assertion int

func newAssertion(holds func(before, after side) bool) assertion {
	var a assertion
	for before := range sides {
		for after := range sides {
			if holds(before, after) {
				a |= 1 << (before*sides + after)
			}
		}
	}
	return a
}

var (
	atStart     = newAssertion(func(before, _ side) bool { return before == sideEdge })
	atEnd       = newAssertion(func(_, after side) bool { return after == sideEdge })
	atLineStart = newAssertion(func(before, _ side) bool { return before <= sideNewline })
	atLineEnd   = newAssertion(func(_, after side) bool { return after <= sideNewline })
)

// atBoundary is \b, or \B. It holds where all dialects say so, or if wide where any does.
func atBoundary(want, wide bool) assertion {
	return newAssertion(func(before, after side) bool {
		ascii := (before == sideWord) != (after == sideWord)
		unicode := (before == sideWord || before == sideDisputed) != (after == sideWord || after == sideDisputed)
		if ascii != unicode {
			return wide
		}
		return ascii == want
	})
}

func (a assertion) holds(before, after side) bool { return a>>(before*sides+after)&1 != 0 }

func (a assertion) traits() traits {
	r := traits{doubtful: true, contextual: a != atEnd, anchored: a == atStart}
	for before := range sides {
		if a.holds(before, sideEdge) {
			r.ends |= 1 << before
		}
	}
	return r
}

func (t *Table) assert(a assertion) *Expr {
	return t.intern(key{kind: kindAssert, min: int(a)}, nil, nil)
}
