package jinja

// expression is a node of the tree that has a value. Its parts go through scope.evaluate.
type expression interface{ value(s *scope) any }

type constant struct{ own any }

func (e constant) value(*scope) any { return e.own }

type variable string

func (e variable) value(s *scope) any { return s.get(string(e)) }

type listDisplay struct {
	kind  listKind
	items []expression
}

func (e listDisplay) value(s *scope) any {
	items := make([]any, len(e.items))
	for i, item := range e.items {
		items[i] = s.evaluate(item)
	}
	return s.sequence(e.kind, items)
}

type dictDisplay struct{ keys, values []expression }

func (e dictDisplay) value(s *scope) any {
	d := s.newDict()
	for i, key := range e.keys {
		s.store(d, s.evaluate(key), s.evaluate(e.values[i]))
	}
	return d
}

type conditional struct{ condition, then, orElse expression }

func (e conditional) value(s *scope) any {
	if truth(s.evaluate(e.condition)) {
		return s.evaluate(e.then)
	}
	return s.evaluate(e.orElse)
}

type unary struct {
	operator string
	operand  expression
}

func (e unary) value(s *scope) any {
	v := s.evaluate(e.operand)
	switch {
	case e.operator == "not":
		return !truth(v)
	case e.operator == "-" && is[float64](v):
		return -float(v) // 0 - v would lose the sign of zero.
	}
	return arithmetic(e.operator, int64(0), v)
}

type binary struct {
	operator    string
	left, right expression
}

func (e binary) value(s *scope) any {
	left := s.evaluate(e.left)
	if e.operator != "and" && e.operator != "or" {
		return s.operate(e.operator, left, s.evaluate(e.right))
	}
	if truth(left) == (e.operator == "or") {
		return left
	}
	return s.evaluate(e.right)
}

// comparison is a chain such as a < b < c.
type comparison struct {
	first     expression
	operators []string
	others    []expression
}

func (e comparison) value(s *scope) any {
	left := s.evaluate(e.first)
	for i, operator := range e.operators {
		right := s.evaluate(e.others[i])
		if !s.holds(operator, left, right) {
			return false
		}
		left = right
	}
	return true
}

type attribute struct {
	owner expression
	name  string
}

func (e attribute) value(s *scope) any { return s.attribute(s.evaluate(e.owner), e.name) }

type subscript struct{ owner, key expression }

func (e subscript) value(s *scope) any { return s.item(s.evaluate(e.owner), s.evaluate(e.key)) }

type slice struct {
	owner  expression
	bounds [3]expression
}

func (e slice) value(s *scope) any {
	return s.slice(s.evaluate(e.owner), s.evaluate(e.bounds[0]), s.evaluate(e.bounds[1]), s.evaluate(e.bounds[2]))
}

// argument has no name if it goes by position. Its name is * or ** if it is spread out.
type argument struct {
	name string
	expression
}

type argumentList []argument

func (l argumentList) evaluate(s *scope) (a arguments) {
	for _, own := range l {
		value := s.evaluate(own.expression)
		if a.named == nil && own.name != "" && own.name != "*" {
			a.named = &dict{}
		}
		switch own.name {
		case "":
			a.list = append(a.list, value)
		case "*":
			a.list = append(a.list, s.items(value)...)
			s.reserve(len(a.list), itemBytes)
		case "**":
			s.update(a.named, arguments{list: []any{value}})
		default:
			a.named.set(own.name, value)
		}
	}
	return a
}

type call struct {
	callee    expression
	arguments argumentList
}

func (e call) value(s *scope) any {
	lookup, isMethod := e.callee.(attribute)
	if !isMethod {
		callee := s.evaluate(e.callee)
		if name, ok := e.callee.(variable); ok && is[undefined](callee) {
			panic(fault("it calls %.40q, which is not defined", name))
		}
		return s.call(callee, e.arguments.evaluate(s))
	}
	owner := s.evaluate(lookup.owner)
	if callee := mutator(owner, lookup.name); callee != nil {
		return callee.call(s.run, e.arguments.evaluate(s))
	}
	callee := s.attribute(owner, lookup.name)
	if is[undefined](callee) {
		panic(fault("it calls %.40q on %s, which has no such method", lookup.name, kind(owner)))
	}
	return s.call(callee, e.arguments.evaluate(s))
}

func (r *run) call(callee any, a arguments) any {
	switch callee := callee.(type) {
	case *function:
		return callee.call(r, a)
	case *loop:
		return callee.recurse(a.get(0, "iterable"))
	}
	panic(fault("it calls %s", kind(callee)))
}

// filtered looks its filter up only when it runs: as in Jinja, a branch that is not taken may name anything.
type filtered struct {
	input     expression
	name      string
	arguments argumentList
}

func (e filtered) value(s *scope) any {
	return s.filter(e.name, s.evaluate(e.input), e.arguments.evaluate(s))
}

type tested filtered

func (e tested) value(s *scope) any {
	return s.test(e.name, s.evaluate(e.input), e.arguments.evaluate(s))
}

// captured is the text that a block prints.
type captured struct{ body block }

func (e *captured) value(s *scope) any { return s.capture(func() { e.body.execute(s.inner()) }) }

type parameter struct {
	name    string
	initial expression
}

type macro struct {
	parameters []parameter
	body       block
}

func (e *macro) value(s *scope) any {
	s.keep()
	return &function{func(r *run, a arguments) any {
		return r.recurse(func() { e.body.execute(e.bind(s.inner(), a)) })
	}}
}

// bind gives a call's scope its arguments.
func (e *macro) bind(s *scope, a arguments) *scope {
	further := &dict{}
	if a.named != nil {
		s.update(further, arguments{named: a.named})
	}
	if caller, ok := further.take("caller"); ok {
		s.set("caller", caller)
	}
	for i, p := range e.parameters {
		value, given := further.take(p.name)
		if i < len(a.list) {
			value = a.list[i]
		} else if !given {
			value = s.evaluate(p.initial)
		}
		s.set(p.name, value)
	}
	s.set("varargs", s.sequence(tuple, a.from(len(e.parameters)).list))
	s.set("kwargs", further)
	return s
}
