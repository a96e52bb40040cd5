package term

import "strings"

// Seen is a list of the texts that a list's items or an object's keys have had. The empty one is nil.
type Seen struct {
	text    string
	earlier *Seen
}

// forgotten is a list to which Step has added a text that it did not keep.
var forgotten = &Seen{}

// Sequel is what follows a Distinct term. It must be comparable.
type Sequel interface {
	// After is given the list with the new text on it. Whether it matches anything must not depend on that text.
	After(t *Table, seen *Seen) *Term
}

// site is what stays the same while a Distinct term takes its text.
type site struct {
	seen *Seen
	then Sequel
}

// A Distinct term has what is left of its item in a, the text so far in text, and this in min once it has forgotten it.
const textForgotten = 1

// Distinct matches a text of item that has not been seen, and then a sequel. The item must not be nullable, and must
// match more texts than have been seen.
func (t *Table) Distinct(item *Term, seen *Seen, then Sequel) *Term {
	return t.intern(Term{key: key{kind: kindDistinct, a: item, detail: site{seen, then}}})
}

func (d *deriver) deriveDistinct(e *Term) *Term {
	at := e.detail.(site)
	rest := d.derive(e.a)
	if rest == Nothing {
		return Nothing
	}
	if at.seen == forgotten {
		d.unsure = true
		return Nothing
	}
	next := key{kind: kindDistinct, detail: at, min: textForgotten}
	rivals, repeats := 0, false
	if e.min != textForgotten {
		rivals, repeats = d.rivals(at.seen, e.text)
	}
	if e.min != textForgotten && (rivals > 0 || !d.forgetful) {
		char := string([]byte{byte(d.symbol)})
		d.low, d.high = d.symbol, d.symbol
		next.min, next.text = 0, e.text+char
		if d.forgetful {
			rest = d.After(e.a, char) // It is counted, so the Distinct terms within it must not forget either.
		}
	}
	next.a = rest
	// If the texts that begin so were all seen, this byte leads nowhere.
	if !d.AtLeast(rest, rivals+1) {
		return Nothing
	}
	longer := Nothing
	if rest != Empty {
		longer = d.intern(Term{key: next})
	}
	if !rest.nullable || repeats {
		return longer
	}
	seen := forgotten
	if next.min != textForgotten {
		seen = d.remember(Seen{next.text, at.seen})
	}
	return d.Or(longer, at.then.After(d.Table, seen))
}

// rivals counts the texts that begin with a prefix and the symbol, and reports whether one of them ends there.
func (d *deriver) rivals(seen *Seen, prefix string) (count int, repeats bool) {
	for ; seen != nil; seen = seen.earlier {
		d.Meter.Spend(1)
		rest, ok := strings.CutPrefix(seen.text, prefix)
		if ok && rest != "" && d.within(rest[0], rest[0]) {
			count++
			repeats = repeats || len(rest) == 1
		}
	}
	return count, repeats
}

func (t *Table) remember(s Seen) *Seen {
	t.Meter.Spend(8 + len(s.text)/8)
	if t.histories[s] == nil {
		t.histories[s] = &s
	}
	return t.histories[s]
}

// count says that a term matches so many texts, or if it is not exact at least so many.
type count struct {
	texts int
	exact bool
}

// AtLeast reports whether e matches n different texts or more.
func (t *Table) AtLeast(e *Term, n int) bool {
	if n <= 1 {
		return n < 1 || e != Nothing
	}
	known := t.counts[e]
	if known.texts < n && !known.exact {
		t.Meter.Enter()
		known = t.count(e, n)
		t.Meter.Leave()
		t.counts[e] = known
	}
	return known.texts >= n
}

// count goes through the prefixes of e by their length, until it has enough. Each one stands for at least one text,
// since no term is a dead end.
func (t *Table) count(e *Term, enough int) count {
	ended := 0
	for prefixes := map[*Term]int{e: 1}; len(prefixes) > 0; {
		longer, open := map[*Term]int{}, 0
		for rest, ways := range prefixes {
			if rest.nullable {
				ended += ways
			}
			for c := 0; c < 256 && ended+open < enough; {
				d := &deriver{Table: t, symbol: c}
				if next := d.run(rest); next != Nothing {
					longer[next] += ways * (d.high - c + 1)
					open += ways * (d.high - c + 1)
				}
				c = d.high + 1
			}
		}
		if ended+open >= enough {
			return count{texts: ended + open}
		}
		prefixes = longer
	}
	return count{texts: ended, exact: true}
}
