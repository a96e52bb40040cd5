package regular

import (
	"slices"
)

// State is what is left of an expression after some text.
type State struct {
	expr   *Expr
	before side
}

// Start returns the state before any text.
func Start(e *Expr) State { return State{expr: e} }

// Accepts reports whether the text may end here.
func (s State) Accepts() bool { return s.expr.ends>>s.before&1 != 0 }

// step is a character that is taken in a state.
type step struct {
	State
	char rune
}

func (t *Table) next(s State, char rune) State {
	next := State{expr: t.derive(step{s, char})}
	if next.expr.contextual {
		next.before = sideOf(char)
	}
	return next
}

// Matches reports whether e matches all of a text.
func (t *Table) Matches(e *Expr, text string) bool {
	s := Start(e)
	for _, char := range text {
		s = t.next(s, char)
		if s.expr == Nothing {
			return false
		}
	}
	return s.Accepts()
}

func (s step) in(e *Expr) step {
	s.expr = e
	return s
}

// derive returns what is left of an expression once it has taken the character.
func (t *Table) derive(s step) *Expr {
	t.meter.Spend(1)
	e := s.expr
	switch {
	case e == All:
		return All
	case e.kind == kindChar && e.class.Has(s.char):
		return Empty
	case e.most == 0 || e.kind == kindChar:
		return Nothing
	case e.kind == kindCat && e.a.kind == kindChar:
		return t.Cat(t.derive(s.in(e.a)), e.b)
	}
	if known, ok := t.steps[s]; ok {
		return known
	}
	t.meter.Enter()
	left := t.deriveParts(s)
	t.meter.Leave()
	t.meter.Spend(6)
	t.steps[s] = left
	return left
}

func (t *Table) deriveParts(s step) *Expr {
	e := s.expr
	switch e.kind {
	case kindNot:
		return t.Not(t.derive(s.in(e.a)))
	case kindCat:
		taken := t.catEach(t.derive(s.in(e.a)), e.b)
		condition := t.skip(s.in(e.a))
		if condition == Nothing {
			return taken
		}
		return t.Or(taken, t.Cat(t.look(condition), t.derive(s.in(e.b))))
	case kindRepeat:
		first := t.derive(s.in(e.a))
		taken := t.catEach(first, t.Repeat(e.a, max(e.min-1, 0), fewer(e.max)))
		if e.min < 2 {
			return taken
		}
		// Turns that take nothing may make up the least count.
		rest := t.catEach(first, t.Repeat(e.a, 0, fewer(fewer(e.max))))
		return t.Or(taken, t.Cat(t.look(t.skip(s.in(e.a))), rest))
	}
	subs := make([]*Expr, len(e.subs))
	for i, sub := range e.subs {
		subs[i] = t.derive(s.in(sub))
	}
	if e.kind == kindAnd {
		return t.And(subs...)
	}
	return t.Or(subs...)
}

func fewer(count int) int {
	if count == Unbounded {
		return count
	}
	return count - 1
}

// catEach is Cat with the tail put behind each alternative, so that states which are equal are also built alike.
func (t *Table) catEach(head, tail *Expr) *Expr {
	if head.kind != kindOr {
		return t.Cat(head, tail)
	}
	subs := make([]*Expr, len(head.subs))
	for i, sub := range head.subs {
		subs[i] = t.Cat(sub, tail)
	}
	return t.Or(subs...)
}

// skip returns what the text after the character must match for the expression to match nothing just before it.
func (t *Table) skip(s step) *Expr {
	e := s.expr
	switch {
	case e.least > 0 || e == Nothing:
		return Nothing
	case !e.doubtful || e.kind == kindRepeat && e.min == 0:
		return All
	}
	t.meter.Enter()
	defer t.meter.Leave()
	switch e.kind {
	case kindAssert:
		if assertion(e.min).holds(s.before, sideOf(s.char)) {
			return All
		}
		return Nothing
	case kindLook:
		return t.derive(s.in(e.a))
	case kindRepeat:
		return t.skip(s.in(e.a))
	case kindCat:
		return t.And(t.skip(s.in(e.a)), t.skip(s.in(e.b)))
	}
	conditions := make([]*Expr, len(e.subs))
	for i, sub := range e.subs {
		conditions[i] = t.skip(s.in(sub))
	}
	return t.Or(conditions...)
}

// Edge leads from one state to the next by any character of a class.
type Edge struct {
	// Chars is an expression that Char made.
	Chars *Expr
	Next  State
}

// Edges returns the ways on from a state after which some text is still accepted. Their classes are disjoint.
func (t *Table) Edges(s State) []Edge {
	return slices.DeleteFunc(t.edges(s), func(e Edge) bool { return !t.Live(e.Next) })
}

func (t *Table) edges(s State) []Edge {
	var edges []Edge
	for _, chars := range t.partition(t.firstClasses(s.expr)) {
		if next := t.next(s, chars.class[0].Low); next.expr != Nothing {
			edges = append(edges, Edge{chars, next})
		}
	}
	return edges
}

// firstClasses returns the classes against which the next character may be tried.
func (t *Table) firstClasses(root *Expr) []*Expr {
	var classes []*Expr
	seen := map[*Expr]bool{}
	for open := []*Expr{root}; len(open) > 0; {
		e := open[len(open)-1]
		open = open[:len(open)-1]
		if seen[e] {
			continue
		}
		seen[e] = true
		t.meter.Spend(2)
		open = append(open, e.subs...)
		if e.a != nil {
			open = append(open, e.a)
		}
		if e.kind == kindCat && e.a.least == 0 {
			open = append(open, e.b)
		}
		if e.kind == kindChar {
			classes = append(classes, e)
		}
	}
	if root.contextual && t.readsSides(root) {
		classes = append(classes, t.Char(Class{{'\n', '\n'}}), t.Char(word.narrow), t.Char(word.wide()))
	}
	return ordered(classes)
}

// readsSides reports whether an expression has an assertion that tells characters apart.
func (t *Table) readsSides(e *Expr) bool {
	t.meter.Enter()
	defer t.meter.Leave()
	switch {
	case e == nil || !e.contextual:
		return false
	case e.kind == kindAssert:
		return assertion(e.min) != atStart
	}
	return t.readsSides(e.a) || t.readsSides(e.b) || slices.ContainsFunc(e.subs, t.readsSides)
}

// partition divides all characters into the fewest classes that none of the given ones cuts.
func (t *Table) partition(classes []*Expr) []*Expr {
	id := identity(classes)
	if known, ok := t.partitions[id]; ok {
		return known
	}
	var cuts []rune
	for _, e := range append(classes, Any) {
		t.meter.Spend(4 * len(e.class))
		for _, r := range e.class {
			cuts = append(cuts, r.Low, r.High+1)
		}
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)

	// The characters from one cut to the next have a label, and each class gives new labels to those that it has.
	labels, last := make([]int, len(cuts)-1), 0
	for _, e := range classes {
		renamed := map[int]int{}
		for _, r := range e.class {
			for i, _ := slices.BinarySearch(cuts, r.Low); cuts[i] <= r.High; i++ {
				t.meter.Spend(1)
				if renamed[labels[i]] == 0 {
					last++
					renamed[labels[i]] = last
				}
				labels[i] = renamed[labels[i]]
			}
		}
	}
	var order []int
	ranges := map[int][]Range{}
	for i, label := range labels {
		if ranges[label] == nil {
			order = append(order, label)
		}
		ranges[label] = append(ranges[label], Range{cuts[i], cuts[i+1] - 1})
	}
	var parts []*Expr
	for _, label := range order {
		if part := t.Char(NewClass(ranges[label]...)); part != Nothing {
			parts = append(parts, part)
		}
	}
	t.partitions[id] = parts
	return parts
}
