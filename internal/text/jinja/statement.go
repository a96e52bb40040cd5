package jinja

import "slices"

// flow says how a statement has ended. It is also the statement break or continue.
type flow uint8

const (
	goesOn flow = iota
	breaks
	continues
)

func (f flow) execute(*scope) flow { return f }

type statement interface{ execute(s *scope) flow }

type block []statement

func (b block) execute(s *scope) flow {
	for _, own := range b {
		if f := own.execute(s); f != goesOn {
			return f
		}
	}
	return goesOn
}

type output struct{ expression }

func (o output) execute(s *scope) flow {
	s.print(s.str(s.evaluate(o.expression)))
	return goesOn
}

type branch struct {
	condition expression
	body      block
}

// branches is if, with its elif and else. It has no scope of its own.
type branches []branch

func (all branches) execute(s *scope) flow {
	for _, b := range all {
		if truth(s.evaluate(b.condition)) {
			return b.body.execute(s)
		}
	}
	return goesOn
}

// target is a variable, the field of a namespace in one, or parts to unpack a value into.
type target struct {
	name, field string
	parts       []target
}

func (t target) assign(s *scope, value any) {
	switch {
	case t.parts != nil:
		for i, item := range s.unpack(value, len(t.parts)) {
			t.parts[i].assign(s, item)
		}
	case t.field == "":
		s.set(t.name, value)
	default:
		n, ok := s.get(t.name).(*namespace)
		if !ok {
			panic(fault("it sets an attribute of %.40s, which is not a namespace", t.name))
		}
		s.store(&n.fields, t.field, value)
	}
}

type assignment struct {
	target
	expression
}

func (a assignment) execute(s *scope) flow {
	a.assign(s, s.evaluate(a.expression))
	return goesOn
}

// with runs a block in a scope of its own.
type with struct {
	assignments []assignment
	body        block
}

func (w with) execute(s *scope) flow {
	inner := s.inner()
	for _, a := range w.assignments {
		a.assign(inner, s.evaluate(a.expression))
	}
	return w.body.execute(inner)
}

type forLoop struct {
	target
	items        expression
	condition    expression // or nil
	recursive    bool
	body, orElse block
}

func (f *forLoop) execute(s *scope) flow { return f.run(s, s.evaluate(f.items), 0) }

func (f *forLoop) run(s *scope, items any, depth int) flow {
	s.reserve(4, entryBytes) // The template may keep the loop, and with it the scope.
	l := &loop{forLoop: f, outer: s, source: s.items(items), depth: depth}
	if f.condition == nil {
		l.chosen, l.source = l.source, nil
	}
	if !l.has(0) {
		return f.orElse.execute(s.inner())
	}
	for ; l.has(l.index); l.index++ {
		// Each turn starts from the variables outside the loop.
		turn := s.inner()
		turn.step()
		turn.set("loop", l)
		f.assign(turn, l.chosen[l.index])
		if f.body.execute(turn) == breaks {
			break
		}
	}
	return goesOn
}

// loop is the variable of that name.
type loop struct {
	*forLoop
	outer *scope
	// chosen are the items that have met the condition. Those of source are tried only when they are needed, since
	// the condition may depend on what the body has done.
	chosen, source []any
	index, depth   int
	// last is what changed was last given, or nil.
	last *list
}

// has reports whether there is an item at an index.
func (l *loop) has(index int) bool {
	for index >= len(l.chosen) && len(l.source) > 0 {
		item, s := l.source[0], l.outer.inner()
		l.source = l.source[1:]
		s.step()
		l.assign(s, item)
		if truth(s.evaluate(l.condition)) {
			l.chosen = append(l.chosen, item)
		}
	}
	return 0 <= index && index < len(l.chosen)
}

func (l *loop) length() int {
	l.has(len(l.chosen) + len(l.source))
	return len(l.chosen)
}

func (l *loop) at(index int) any {
	if !l.has(index) {
		return undefined{}
	}
	return l.chosen[index]
}

func (l *loop) attribute(name string) any {
	switch name {
	case "index":
		return int64(l.index + 1)
	case "index0":
		return int64(l.index)
	case "revindex":
		return int64(l.length() - l.index)
	case "revindex0":
		return int64(l.length() - l.index - 1)
	case "length":
		return int64(l.length())
	case "depth":
		return int64(l.depth + 1)
	case "depth0":
		return int64(l.depth)
	case "first":
		return l.index == 0
	case "last":
		return !l.has(l.index + 1)
	case "previtem":
		return l.at(l.index - 1)
	case "nextitem":
		return l.at(l.index + 1)
	case "cycle":
		return &function{func(_ *run, a arguments) any { return a.get(l.index%max(1, len(a.list)), "") }}
	case "changed":
		return &function{l.changed}
	}
	return undefined{}
}

func (l *loop) changed(r *run, a arguments) any {
	before := l.last
	l.last = r.sequence(tuple, slices.Clone(a.list))
	return before == nil || !r.equal(before, l.last, 0)
}

func (l *loop) recurse(items any) any {
	if !l.recursive {
		panic(fault("it calls a loop that is not marked as recursive"))
	}
	return l.outer.recurse(func() { l.run(l.outer, items, l.depth+1) })
}
