// Package term has context-free languages over bytes. A term is all that may still follow, so it is also a matcher's
// state: a byte takes it to its derivative. Every term but Nothing matches some text, which is why a model is never
// led into a dead end.
package term

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// Unbounded is a count without limit.
const Unbounded = regular.Unbounded

type kind uint8

const (
	kindNothing kind = iota
	kindEmpty
	kindText
	kindSwitch
	kindCat
	kindOr
	kindRepeat
	kindRule
	kindLazy
	kindDistinct
	kindTokens
)

// Term is a language. Those of one Table that are built alike are the same pointer.
type Term struct {
	key
	id       uint32
	nullable bool
	subs     []*Term
	branches []branch
	// While one derivative is being taken, this is the term's own. Shared terms are thus derived once.
	derivedBy *deriver
	derived   *Term
}

type key struct {
	kind     kind
	min, max int32
	a, b     *Term
	text     string // a literal, or the identity of subs or branches
	detail   any    // a Lazy, a site or *Tokens
}

// branch takes one byte from low to high, and goes on to a term.
type branch struct {
	low, high byte
	next      *Term
}

var (
	// Nothing matches no text.
	Nothing = &Term{key: key{kind: kindNothing}, id: 0}
	// Empty matches the text of no bytes.
	Empty = &Term{key: key{kind: kindEmpty}, id: 1, nullable: true}
)

// Nullable reports whether the text may end here.
func (e *Term) Nullable() bool { return e.nullable }

// Table makes terms, and remembers what it has found out about them. It is not safe for concurrent use.
type Table struct {
	Meter   *work.Meter
	Regular *regular.Table

	lastID     uint32
	terms      map[key]*Term
	expansions map[*Term]*Term
	encodings  map[encoded]*Term
	histories  map[Seen]*Seen
	counts     map[*Term]count
}

// NewTable returns an empty table with a meter of its own.
func NewTable() *Table {
	meter := &work.Meter{}
	t := &Table{Meter: meter, Regular: regular.NewTable(meter), lastID: Empty.id}
	t.Forget()
	return t
}

// Forget frees what the table remembers. Its terms stay valid.
func (t *Table) Forget() {
	t.Regular.Forget()
	t.terms = map[key]*Term{}
	t.expansions = map[*Term]*Term{}
	t.encodings = map[encoded]*Term{}
	t.histories = map[Seen]*Seen{}
	t.counts = map[*Term]count{}
}

func (t *Table) add(e Term) *Term {
	t.Meter.Spend(work.Node + len(e.subs) + 2*len(e.branches))
	t.lastID++
	e.id = t.lastID
	return &e
}

func (t *Table) intern(e Term) *Term {
	t.Meter.Spend(3 + len(e.text)/8)
	known, ok := t.terms[e.key]
	if !ok {
		known = t.add(e)
		t.terms[e.key] = known
	}
	return known
}

// Text matches exactly a text.
func (t *Table) Text(text string) *Term {
	// A long text is cut up, since each of its bytes makes a term of the rest.
	const longest = 64
	e := Empty
	for text != "" {
		cut := max(0, len(text)-longest)
		e = t.Cat(t.intern(Term{key: key{kind: kindText, text: text[cut:]}}), e)
		text = text[:cut]
	}
	return e
}

// branching matches by its first byte. The branches are in order, and do not overlap.
func (t *Table) branching(branches []branch) *Term {
	var joined []branch
	for _, b := range branches {
		switch last := len(joined) - 1; {
		case b.next == Nothing:
		case last >= 0 && joined[last].next == b.next && joined[last].high+1 == b.low:
			joined[last].high = b.high
		default:
			joined = append(joined, b)
		}
	}
	if joined == nil {
		return Nothing
	}
	var ids []byte
	for _, b := range joined {
		ids = binary.LittleEndian.AppendUint32(append(ids, b.low, b.high), b.next.id)
	}
	return t.intern(Term{key: key{kind: kindSwitch, text: string(ids)}, branches: joined})
}

// Cat matches its parts one after another.
func (t *Table) Cat(parts ...*Term) *Term {
	if slices.Contains(parts, Nothing) {
		return Nothing
	}
	e := Empty
	for _, part := range slices.Backward(parts) {
		e = t.prepend(part, e)
	}
	return e
}

// prepend keeps a sequence as a list, so that a byte touches only its head, however deep the text is nested.
func (t *Table) prepend(head, tail *Term) *Term {
	switch {
	case head == Empty:
		return tail
	case tail == Empty:
		return head
	case head.kind != kindCat:
		return t.intern(Term{key: key{kind: kindCat, a: head, b: tail}, nullable: head.nullable && tail.nullable})
	}
	var heads []*Term
	for ; head.kind == kindCat; head = head.b {
		heads = append(heads, head.a)
	}
	return t.Cat(append(heads, head, tail)...)
}

// Or matches what any of the choices does.
func (t *Table) Or(choices ...*Term) *Term {
	var subs []*Term
	for _, e := range choices {
		if e.kind == kindOr {
			subs = append(subs, e.subs...)
		} else if e != Nothing {
			subs = append(subs, e)
		}
	}
	t.Meter.Spend(2 * len(subs))
	slices.SortFunc(subs, func(a, b *Term) int { return cmp.Compare(a.id, b.id) })
	subs = slices.Compact(subs)
	switch len(subs) {
	case 0:
		return Nothing
	case 1:
		return subs[0]
	}
	ids := make([]byte, 0, 4*len(subs))
	for _, e := range subs {
		ids = binary.LittleEndian.AppendUint32(ids, e.id)
	}
	nullable := slices.ContainsFunc(subs, (*Term).Nullable)
	return t.intern(Term{key: key{kind: kindOr, text: string(ids)}, subs: subs, nullable: nullable})
}

// Optional matches e or nothing at all.
func (t *Table) Optional(e *Term) *Term { return t.Or(e, Empty) }

// Repeat matches from least to most of e.
func (t *Table) Repeat(e *Term, least, most int) *Term {
	switch {
	case least > most || e == Nothing && least > 0:
		return Nothing
	case most == 0 || e == Empty || e == Nothing:
		return Empty
	case least == 1 && most == 1:
		return e
	case e.nullable:
		least = 0
	}
	return t.intern(Term{key: key{kind: kindRepeat, a: e, min: int32(least), max: int32(most)}, nullable: least == 0})
}

// Rule returns a term that may be used before Define gives it a body, and so may contain itself. The body must match
// some text, be as nullable as is said here, and not begin with the rule.
func (t *Table) Rule(nullable bool) *Term {
	return t.add(Term{key: key{kind: kindRule}, nullable: nullable})
}

// Define gives a Rule its body.
func (e *Term) Define(body *Term) { e.a = body }

// Lazy is a state of a machine that has too many to write them all out. It must be comparable.
type Lazy interface {
	// Expand returns the next step, which ends in further lazy terms.
	Expand(t *Table) *Term
}

// Lazy returns a term that is expanded once a text comes to it. It must match some text.
func (t *Table) Lazy(state Lazy, nullable bool) *Term {
	return t.intern(Term{key: key{kind: kindLazy, detail: state}, nullable: nullable})
}

func (t *Table) expand(e *Term) *Term {
	known, ok := t.expansions[e]
	if !ok {
		known = e.detail.(Lazy).Expand(t)
		t.expansions[e] = known
	}
	return known
}

// Tokens is a set of token ids.
type Tokens struct {
	// IDs are ranges of ids in the place of code points.
	IDs regular.Class
}

// Token matches one whole token of a set.
func (t *Table) Token(set *Tokens) *Term {
	if len(set.IDs) == 0 {
		return Nothing
	}
	return t.intern(Term{key: key{kind: kindTokens, detail: set}})
}

// FirstTokens returns the sets of the Token terms with which e may begin. No lazy term has one.
func (t *Table) FirstTokens(root *Term) []*Tokens {
	var sets []*Tokens
	seen := map[*Term]bool{}
	for open := []*Term{root}; len(open) > 0; {
		e := open[len(open)-1]
		open = open[:len(open)-1]
		if seen[e] {
			continue
		}
		seen[e] = true
		t.Meter.Spend(2)
		open = append(open, e.subs...)
		switch e.kind {
		case kindTokens:
			sets = append(sets, e.detail.(*Tokens))
		case kindRepeat, kindRule:
			open = append(open, e.a)
		case kindCat:
			open = append(open, e.a)
			if e.a.nullable {
				open = append(open, e.b)
			}
		}
	}
	return sets
}
