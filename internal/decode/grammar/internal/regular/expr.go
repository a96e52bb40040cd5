// Package regular has regular languages over code points, with intersection, complement and lookahead. They are
// matched by Brzozowski's derivatives, so no automaton is built beyond the states that a text comes to.
package regular

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// Unbounded is a count or a length without limit.
const Unbounded = math.MaxInt32

type kind uint8

const (
	kindNothing kind = iota
	kindEmpty
	kindChar
	kindCat
	kindOr
	kindRepeat
	kindAssert // a condition on the characters at either side
	kindLook   // all the rest of the text is in a
	// These two stand only where nothing follows them.
	kindAnd
	kindNot
)

// Expr is an expression. Those of one Table that are built alike are the same pointer.
type Expr struct {
	key
	id    uint32
	subs  []*Expr
	class Class
	traits
}

type key struct {
	kind     kind
	a, b     *Expr
	min, max int    // A repeat's counts. An assertion has its sides in min.
	list     string // the identity of subs or class
}

type traits struct {
	// ends has a bit for each side after which the text may end here.
	ends uint8
	// It takes from least to most characters, and matches only if need are left, which lookahead may make more.
	least, most, need int
	// doubtful says that it may match no text at all, which only a search can tell.
	doubtful bool
	// contextual says that it depends on the character before.
	contextual bool
	// anchored says that it matches only at the start of the text.
	anchored bool
}

// The expressions that all tables share.
var (
	// Nothing matches no text.
	Nothing = &Expr{key: key{kind: kindNothing}, id: 0}
	// Empty matches the text of no characters.
	Empty = &Expr{key: key{kind: kindEmpty}, id: 1, traits: traits{ends: allSides}}
	// Any matches one character.
	Any = &Expr{key: key{kind: kindChar}, id: 2, class: Scalars, traits: traits{least: 1, most: 1, need: 1}}
	// All matches every text.
	All = &Expr{
		key: key{kind: kindRepeat, a: Any, max: Unbounded}, id: 3, traits: traits{ends: allSides, most: Unbounded},
	}
)

// Table makes expressions, and remembers what it has found out about them. It is not safe for concurrent use.
type Table struct {
	meter      *work.Meter
	lastID     uint32
	exprs      map[key]*Expr
	steps      map[step]*Expr
	partitions map[string][]*Expr
	live       map[State]bool
}

// NewTable returns an empty table that pays its work to a meter.
func NewTable(meter *work.Meter) *Table {
	t := &Table{meter: meter, lastID: All.id}
	t.Forget()
	return t
}

// Forget frees what the table remembers. Its expressions stay valid.
func (t *Table) Forget() {
	t.exprs = map[key]*Expr{All.key: All}
	t.steps = map[step]*Expr{}
	t.partitions = map[string][]*Expr{}
	t.live = map[State]bool{}
}

func (t *Table) intern(k key, subs []*Expr, class Class) *Expr {
	t.meter.Spend(2 + len(k.list)/8)
	if e, ok := t.exprs[k]; ok {
		return e
	}
	t.meter.Spend(work.Node + len(subs) + len(class))
	t.lastID++
	e := &Expr{key: k, id: t.lastID, subs: subs, class: class}
	e.traits = traitsOf(e)
	t.exprs[k] = e
	return e
}

func sum(a, b int) int { return int(min(int64(a)+int64(b), Unbounded)) }

func product(a, b int) int { return int(min(int64(a)*int64(b), Unbounded)) }

func traitsOf(e *Expr) traits {
	switch a, b := e.a, e.b; e.kind {
	case kindChar:
		return Any.traits
	case kindCat:
		return traits{
			ends: a.ends & b.ends, least: sum(a.least, b.least), most: sum(a.most, b.most),
			need: max(a.need, sum(a.least, b.need)), doubtful: a.doubtful || b.doubtful,
			contextual: a.contextual || b.contextual, anchored: a.anchored || b.anchored,
		}
	case kindRepeat:
		r := traits{ends: allSides, most: product(a.most, e.max), doubtful: a.doubtful, contextual: a.contextual}
		if e.min > 0 {
			r.ends, r.least = a.ends, product(a.least, e.min)
			r.need = max(r.least, a.need)
		}
		return r
	case kindAssert:
		return assertion(e.min).traits()
	case kindLook:
		return traits{ends: a.ends, need: a.need, doubtful: true, contextual: a.contextual}
	case kindNot:
		return traits{ends: allSides &^ a.ends, most: Unbounded, doubtful: true, contextual: a.contextual}
	}
	r := e.subs[0].traits
	for _, sub := range e.subs[1:] {
		r.contextual = r.contextual || sub.contextual
		if e.kind == kindOr {
			r.ends |= sub.ends
			r.least, r.most, r.need = min(r.least, sub.least), max(r.most, sub.most), min(r.need, sub.need)
			r.doubtful = r.doubtful || sub.doubtful
			r.anchored = r.anchored && sub.anchored
		} else {
			r.ends &= sub.ends
			r.least, r.most, r.need = max(r.least, sub.least), min(r.most, sub.most), max(r.need, sub.need)
			r.doubtful = true
		}
	}
	return r
}

// Char matches one character of a class.
func (t *Table) Char(c Class) *Expr {
	c = c.Intersect(Scalars)
	switch {
	case len(c) == 0:
		return Nothing
	case slices.Equal(c, Scalars):
		return Any
	}
	list := make([]byte, 0, 8*len(c))
	for _, r := range c {
		list = binary.LittleEndian.AppendUint64(list, uint64(r.Low)<<32|uint64(r.High))
	}
	return t.intern(key{kind: kindChar, list: string(list)}, nil, c)
}

// Class returns the characters of an expression that Char made.
func (e *Expr) Class() Class { return e.class }

// Literal matches exactly a text.
func (t *Table) Literal(text string) *Expr {
	t.meter.Spend(len(text))
	e := Empty
	for _, r := range slices.Backward([]rune(text)) {
		e = t.Cat(t.Char(Class{{r, r}}), e)
	}
	return e
}

// Literals matches any one of some texts. Their common prefixes are shared, so that a long list is cheap to follow.
func (t *Table) Literals(texts []string) *Expr {
	t.meter.Spend(4 * len(texts))
	return t.trie(slices.Compact(slices.Sorted(slices.Values(texts))), 0)
}

// trie matches what follows the first bytes of some sorted texts, which agree in those.
func (t *Table) trie(texts []string, at int) *Expr {
	t.meter.Enter()
	defer t.meter.Leave()
	if len(texts) == 1 {
		return t.Literal(texts[0][at:])
	}
	var choices []*Expr
	for len(texts) > 0 {
		_, size := utf8.DecodeRuneInString(texts[0][at:])
		first := texts[0][at : at+size]
		n := 1
		for size > 0 && n < len(texts) && len(texts[n]) >= at+size && texts[n][at:at+size] == first {
			n++
		}
		choices = append(choices, t.Cat(t.Literal(first), t.trie(texts[:n], at+size)))
		texts = texts[n:]
	}
	return t.Or(choices...)
}

// Cat matches a and then b. The first must not come from And or Not.
func (t *Table) Cat(a, b *Expr) *Expr {
	switch {
	case a == Nothing || b == Nothing:
		return Nothing
	case b == Empty:
		return a
	}
	var heads []*Expr
	for ; a.kind == kindCat; a = a.b {
		heads = append(heads, a.a)
	}
	b = t.prepend(a, b)
	for _, head := range slices.Backward(heads) {
		b = t.prepend(head, b)
	}
	return b
}

func (t *Table) prepend(head, tail *Expr) *Expr {
	next, rest := tail.split()
	switch {
	case head == Empty || tail == Nothing:
		return tail
	case tail == Empty:
		return head
	case head.kind == kindLook && next.kind == kindLook:
		// Without this a lookahead in a loop would make a new state at every turn.
		return t.Cat(t.look(t.And(head.a, next.a)), rest)
	case head.kind == kindAssert && assertion(head.min) == atEnd && tail.ends == allSides:
		return head
	}
	return t.intern(key{kind: kindCat, a: head, b: tail}, nil, nil)
}

// split returns the first part of a sequence, and the rest.
func (e *Expr) split() (head, tail *Expr) {
	if e.kind == kindCat {
		return e.a, e.b
	}
	return e, Empty
}

// Repeat matches from least to most of e.
func (t *Table) Repeat(e *Expr, least, most int) *Expr {
	switch {
	case least > most || e == Nothing && least > 0:
		return Nothing
	case most == 0 || e == Empty || e == Nothing:
		return Empty
	case least == 1 && most == 1:
		return e
	}
	return t.intern(key{kind: kindRepeat, a: e, min: least, max: most}, nil, nil)
}

// flatten returns the operands of an Or or an And in a fixed order, once each, and without the neutral one.
func (t *Table) flatten(k kind, neutral *Expr, operands []*Expr) []*Expr {
	var subs []*Expr
	for _, e := range operands {
		if e.kind == k {
			subs = append(subs, e.subs...)
		} else if e != neutral {
			subs = append(subs, e)
		}
	}
	t.meter.Spend(2 * len(subs))
	return ordered(subs)
}

func ordered(list []*Expr) []*Expr {
	slices.SortFunc(list, func(a, b *Expr) int { return cmp.Compare(a.id, b.id) })
	return slices.Compact(list)
}

func identity(list []*Expr) string {
	ids := make([]byte, 0, 4*len(list))
	for _, e := range list {
		ids = binary.LittleEndian.AppendUint32(ids, e.id)
	}
	return string(ids)
}

// Or matches what any of the operands does.
func (t *Table) Or(operands ...*Expr) *Expr {
	subs := t.joinCounts(t.flatten(kindOr, Nothing, operands))
	switch len(subs) {
	case 0:
		return Nothing
	case 1:
		return subs[0]
	}
	return t.intern(key{kind: kindOr, list: identity(subs)}, subs, nil)
}

// joinCounts makes x{1,5}y|x{3,9}y into x{1,9}y. Otherwise a pattern such as .*e.{0,30} has a state for every set of
// places at which an e was seen.
func (t *Table) joinCounts(subs []*Expr) []*Expr {
	if len(subs) < 2 {
		return subs
	}
	var joined, counted []*Expr
	for _, e := range subs {
		if head, _ := e.split(); head.kind == kindRepeat {
			counted = append(counted, e)
		} else {
			joined = append(joined, e)
		}
	}
	if len(counted) < 2 {
		return subs
	}
	t.meter.Spend(4 * len(counted))
	slices.SortFunc(counted, func(a, b *Expr) int {
		x, afterX := a.split()
		y, afterY := b.split()
		return cmp.Or(cmp.Compare(x.a.id, y.a.id), cmp.Compare(afterX.id, afterY.id), cmp.Compare(x.min, y.min))
	})
	for len(counted) > 0 {
		e := counted[0]
		head, tail := e.split()
		most := head.max
		for counted = counted[1:]; len(counted) > 0; counted = counted[1:] {
			next, rest := counted[0].split()
			if next.a != head.a || rest != tail || next.min-1 > most {
				break
			}
			most = max(most, next.max)
		}
		if most != head.max {
			e = t.Cat(t.Repeat(head.a, head.min, most), tail)
		}
		joined = append(joined, e)
	}
	return ordered(joined)
}

// And matches what all of the operands do. Nothing may be made to follow it.
func (t *Table) And(operands ...*Expr) *Expr {
	subs := t.flatten(kindAnd, All, operands)
	need, most := 0, Unbounded
	for _, e := range subs {
		need, most = max(need, e.need), min(most, e.most)
	}
	switch {
	case len(subs) == 0:
		return All
	case subs[0] == Nothing || need > most:
		return Nothing
	case len(subs) == 1:
		return subs[0]
	}
	return t.intern(key{kind: kindAnd, list: identity(subs)}, subs, nil)
}

// Not matches what e does not. Nothing may be made to follow it.
func (t *Table) Not(e *Expr) *Expr {
	switch {
	case e == Nothing:
		return All
	case e.isAll():
		return Nothing
	case e.kind == kindNot:
		return e.a
	}
	return t.intern(key{kind: kindNot, a: e}, nil, nil)
}

// isAll reports whether e plainly matches every text.
func (e *Expr) isAll() bool { return e == All || e.kind == kindOr && slices.Contains(e.subs, All) }

func (t *Table) look(e *Expr) *Expr {
	switch {
	case e == Nothing:
		return Nothing
	case e.isAll():
		return Empty
	}
	return t.intern(key{kind: kindLook, a: e}, nil, nil)
}

// Containing matches the texts in which e matches anywhere.
func (t *Table) Containing(e *Expr) *Expr {
	if e.anchored {
		return t.Cat(e, All)
	}
	return t.Cat(All, t.Cat(e, All))
}
