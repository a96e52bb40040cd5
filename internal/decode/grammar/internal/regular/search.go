package regular

import (
	"cmp"
	"container/heap"
	"slices"
)

// visit is a state that a search has come to, and the way there.
type visit struct {
	State
	from  *visit
	char  rune
	depth int
}

// frontier is a heap with the state on top that looks nearest to a match.
type frontier []*visit

func (f frontier) Len() int      { return len(f) }
func (f frontier) Swap(i, j int) { f[i], f[j] = f[j], f[i] }
func (f *frontier) Push(v any)   { *f = append(*f, v.(*visit)) }

func (f frontier) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(f[i].expr.need, f[j].expr.need), cmp.Compare(f[i].depth, f[j].depth)) < 0
}

func (f *frontier) Pop() any {
	v := (*f)[len(*f)-1]
	*f = (*f)[:len(*f)-1]
	return v
}

// search returns a state that is a goal, or nil if none can be reached. Every state that accepts must be a goal.
func (t *Table) search(start State, isGoal func(State) bool) *visit {
	seen := map[State]bool{start: true}
	for open := (frontier{{State: start}}); len(open) > 0; {
		v := heap.Pop(&open).(*visit)
		if isGoal(v.State) {
			return v
		}
		if t.hopeless(v.State) {
			continue
		}
		for _, e := range t.edges(v.State) {
			if !seen[e.Next] {
				t.meter.Spend(10)
				seen[e.Next] = true
				heap.Push(&open, &visit{e.Next, v, e.Chars.class.example(), v.depth + 1})
			}
		}
	}
	for s := range seen {
		t.live[s] = false
	}
	return nil
}

// hopeless reports whether a state is known to match nothing, or would even without its limit on the length. That
// spares a search through every length.
func (t *Table) hopeless(s State) bool {
	if live, known := t.live[s]; known {
		return !live
	}
	isLength := func(e *Expr) bool { return e.kind == kindRepeat && e.a == Any }
	if s.expr.kind != kindAnd || !slices.ContainsFunc(s.expr.subs, isLength) {
		return false
	}
	s.expr = t.And(slices.DeleteFunc(slices.Clone(s.expr.subs), isLength)...)
	return !t.Live(s)
}

func (t *Table) knownLive(s State) bool {
	return s.Accepts() || !s.expr.doubtful && s.expr != Nothing || t.live[s]
}

// Live reports whether any text is accepted from a state.
func (t *Table) Live(s State) bool {
	if t.knownLive(s) {
		return true
	}
	if _, known := t.live[s]; known || s.expr == Nothing {
		return false
	}
	for v := t.search(s, t.knownLive); v != nil; v = v.from {
		t.live[v.State] = true
	}
	return t.live[s]
}

// Example returns a short text that e matches, if there is one.
func (t *Table) Example(e *Expr) (text string, ok bool) {
	v := t.search(Start(e), State.Accepts)
	if v == nil {
		return "", false
	}
	var chars []rune
	for ; v.from != nil; v = v.from {
		chars = append(chars, v.char)
	}
	slices.Reverse(chars)
	return string(chars), true
}

// example returns a character of the class, a letter if it can.
func (c Class) example() rune {
	if letters := c.Intersect(Class{{'a', 'z'}}); letters != nil {
		return letters[0].Low
	}
	return c[0].Low
}

// Intersect is And for whole texts. It settles at once whether a single text is among the others.
func (t *Table) Intersect(a, b *Expr) *Expr {
	if a == b || a == All || b == All || a == Nothing || b == Nothing {
		return t.And(a, b)
	}
	for _, pair := range [][2]*Expr{{a, b}, {b, a}} {
		text, ok := t.onlyText(pair[0])
		if ok && t.Matches(pair[1], text) {
			return pair[0]
		}
		if ok {
			return Nothing
		}
	}
	return t.And(a, b)
}

// onlyText returns the text of an expression that Literal made.
func (t *Table) onlyText(e *Expr) (text string, ok bool) {
	var chars []rune
	for e != Empty {
		t.meter.Spend(1)
		head, tail := e.split()
		if len(head.class) != 1 || head.class[0].Low != head.class[0].High {
			return "", false
		}
		chars = append(chars, head.class[0].Low)
		e = tail
	}
	return string(chars), true
}
