package schema

import (
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// maxQuotas limits the quotas of one array, since an item is written for each subset of them.
const maxQuotas = 6

// list is the machine that writes the arrays of a shape.
type list struct {
	*array
	punctuation
	// items has those for each index, and last those for all later ones.
	items [][]listItem
	// distinct is unique, once the items can be counted.
	distinct bool
	finishes map[position]bool
	place    string
}

// listItem is an item that counts for some quotas, one bit each.
type listItem struct {
	term   *term.Term
	quotas int
}

// position is how far a list has come. Counts that no longer matter stop growing, so that states recur.
type position struct {
	index   int
	matches [maxQuotas]int32
}

func (c *Compiler) writeArray(a *array, m manner) *term.Term {
	if a.repeats {
		work.Fail("the keyword uniqueItems is not supported under not, if or an overlapping oneOf")
	}
	if len(a.quotas) > maxQuotas {
		work.Fail("the keyword contains is supported at most %d times for one array, with each negated items",
			maxQuotas)
	}
	l := &list{array: a, punctuation: c.punctuate("[]", m), finishes: map[position]bool{}}
	if a.unique {
		m = canonical
	}
	first := len(a.prefix)
	for _, q := range a.quotas {
		if q.matches.empty() {
			return term.Nothing
		}
		first = max(first, q.from)
	}
	for index := range first + 1 {
		l.items = append(l.items, c.listItems(a, index, m))
	}
	if !l.canFinish(c.t, position{}) {
		return term.Nothing
	}
	if a.unique {
		l.distinct, l.finishes, l.place = true, map[position]bool{}, c.item(a, first).place()
		c.uniqueLists = append(c.uniqueLists, l)
	}
	return c.t.Cat(l.open, c.t.Lazy(listState{list: l}, false))
}

func (c *Compiler) listItems(a *array, index int, m manner) []listItem {
	var items []listItem
	for subset := range 1 << len(a.quotas) {
		parts := []*formula{c.item(a, index)}
		for i, q := range a.quotas {
			switch counted := subset>>i&1 != 0; {
			case counted && index < q.from:
				parts = append(parts, c.nothing)
			case counted:
				parts = append(parts, q.item)
			case index >= q.from && q.matches.most != regular.Unbounded:
				parts = append(parts, c.not(q.item))
			}
		}
		if e := c.write(c.and(parts...), m); e != term.Nothing {
			items = append(items, listItem{e, subset})
		}
	}
	return items
}

func (l *list) checkUnique(t *term.Table) {
	if !l.canFinish(t, position{}) {
		work.Fail("the keyword uniqueItems cannot be enforced, "+
			"since the list needs more items than are sure to differ, at %.200s", l.place)
	}
}

func (l *list) quotasMet(p position) bool {
	for i, q := range l.quotas {
		if int(p.matches[i]) < q.matches.least {
			return false
		}
	}
	return true
}

func (l *list) canEnd(p position) bool { return p.index >= l.length.least && l.quotasMet(p) }

// fits reports whether an item may stand at an index, whichever distinct ones came before.
func (l *list) fits(t *term.Table, item listItem, index int) bool {
	return index < l.length.most && (!l.distinct || t.AtLeast(item.term, index+1))
}

// after returns the position after an item, unless it would pass a quota.
func (l *list) after(p position, item listItem) (next position, ok bool) {
	if l.distinct || l.length.most != regular.Unbounded || p.index < max(len(l.items), l.length.least) {
		p.index++
	}
	for i, q := range l.quotas {
		matches := int(p.matches[i])
		switch {
		case item.quotas>>i&1 == 0:
		case matches == q.matches.most:
			return p, false
		case q.matches.most != regular.Unbounded || matches < q.matches.least:
			p.matches[i]++
		}
	}
	return p, true
}

func (l *list) itemsAt(index int) []listItem { return l.items[min(index, len(l.items)-1)] }

// canFinish reports whether some items lead from a position to a valid end.
func (l *list) canFinish(t *term.Table, p position) bool {
	if l.canEnd(p) {
		return true
	}
	finishes, known := l.finishes[p]
	if !known {
		t.Meter.Enter()
		t.Meter.Spend(10)
		finishes = l.search(t, p)
		t.Meter.Leave()
		l.finishes[p] = finishes
	}
	return finishes
}

func (l *list) search(t *term.Table, p position) bool {
	inRest := p.index >= len(l.items)-1
	for _, item := range l.itemsAt(p.index) {
		next, ok := l.after(p, item)
		switch {
		case !ok || !l.fits(t, item, p.index):
		case inRest && item.quotas == 0 && l.quotasMet(p) && l.fits(t, item, l.length.least-1):
			return true
		case inRest && p.index >= l.length.least && !l.helps(p, item):
		case l.canFinish(t, next):
			return true
		}
	}
	return false
}

// helps reports whether an item counts for a quota that is not yet met.
func (l *list) helps(p position, item listItem) bool {
	for i, q := range l.quotas {
		if item.quotas>>i&1 != 0 && int(p.matches[i]) < q.matches.least {
			return true
		}
	}
	return false
}

// listState is a list between two items.
type listState struct {
	list *list
	position
	seen *term.Seen
}

func (s listState) After(t *term.Table, seen *term.Seen) *term.Term {
	s.seen = seen
	return t.Lazy(s, false)
}

func (s listState) Expand(t *term.Table) *term.Term {
	l := s.list
	var choices []*term.Term
	for _, item := range l.itemsAt(s.index) {
		next, ok := l.after(s.position, item)
		if !ok || !l.fits(t, item, s.index) || !l.canFinish(t, next) {
			continue
		}
		rest := listState{list: l, position: next}
		if l.distinct {
			choices = append(choices, t.Distinct(item.term, s.seen, rest))
		} else {
			choices = append(choices, t.Cat(item.term, t.Lazy(rest, false)))
		}
	}
	more := t.Cat(l.before(s.index), t.Or(choices...))
	if l.canEnd(s.position) {
		return t.Or(more, l.end)
	}
	return more
}
