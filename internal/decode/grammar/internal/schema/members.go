package schema

import (
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// objectStyle is a way to spell objects.
type objectStyle struct {
	punctuation
	member func(name string, value *formula) *term.Term
	// colon is nil in a style that has only the named properties.
	colon  *term.Term
	manner manner
}

func (c *Compiler) jsonStyle(m manner) objectStyle {
	t := c.t
	style := objectStyle{punctuation: c.punctuate("{}", m), colon: t.Text(": "), manner: m}
	if m != canonical {
		style.colon = t.Cat(t.Text(":"), Space(t))
	}
	style.member = func(name string, value *formula) *term.Term {
		return t.Cat(c.writeKey(name, m), style.colon, c.write(value, m))
	}
	return style
}

// writeObjects writes a choice of shapes. One that is valid only through a member which the schema never asked for is
// a last resort: {"cat": 1, "dog": null} does satisfy exactly one of two branches, but nobody wants it.
func (c *Compiler) writeObjects(shapes []*object, style objectStyle) *term.Term {
	if len(shapes) == 0 {
		return term.Nothing
	}
	write := func(contrived bool) func() *term.Term {
		return func() *term.Term {
			var choices []*term.Term
			for _, o := range shapes {
				if o.contrived() == contrived {
					for _, named := range c.witnesses(o) {
						choices = append(choices, c.writeObject(named, style))
					}
				}
			}
			return c.t.Or(choices...)
		}
	}
	return c.prefer(choice{"shapes", &shapes[0], style.manner}, write(false), write(true))
}

func (o *object) contrived() bool {
	return len(o.some) > 0 || slices.ContainsFunc(o.names, func(name string) bool {
		return o.properties[name].required && !o.properties[name].declared
	})
}

// witnesses returns shapes in which a particular property satisfies each rule that some member must: one of those
// that are named, or a new one.
func (c *Compiler) witnesses(o *object) []*object {
	if len(o.some) == 0 {
		return []*object{o}
	}
	if known, ok := c.witnessed[o]; ok {
		return known
	}
	c.meter.Enter()
	defer c.meter.Leave()
	rule, rest := o.some[0], *o
	rest.some = o.some[1:]
	names := slices.DeleteFunc(slices.Clone(o.names), func(name string) bool { return !c.r.Matches(rule.keys, name) })
	for _, further := range c.furtherMembers(o, c.r.And(rule.keys, c.r.Repeat(regular.Any, 1, regular.Unbounded))) {
		if name, ok := c.r.Example(further.keys); ok {
			names = append(names, name)
		}
	}
	var shapes []*object
	for _, name := range names {
		named := c.intersectObjects(&rest, c.objectWith(name, property{value: rule.value, required: true}))
		if named != nil {
			shapes = append(shapes, c.witnesses(named)...)
		}
	}
	c.witnessed[o] = shapes
	return shapes
}

// furtherMembers divides some keys, less the named ones, by the rules that hold for them.
func (c *Compiler) furtherMembers(o *object, keys *regular.Expr) []memberRule {
	var groups []memberRule
	add := func(keys *regular.Expr, value *formula) {
		c.meter.Spend(work.Node)
		if value != c.nothing && c.r.Live(regular.Start(keys)) {
			groups = append(groups, memberRule{keys, value})
		}
	}
	if keys == regular.Nothing {
		return nil
	}
	add(c.r.And(keys, c.r.Not(c.r.Literals(o.names))), c.anything)
	for _, rule := range o.each {
		whole := groups
		groups = nil
		for _, g := range whole {
			if value := c.and(g.value, rule.value); value != c.nothing {
				add(c.r.And(g.keys, rule.keys), value)
			}
			add(c.r.And(g.keys, c.r.Not(rule.keys)), g.value)
		}
	}
	return groups
}

func (c *Compiler) writeObject(o *object, style objectStyle) *term.Term {
	c.meter.Spend(work.Node + 4*len(o.names))
	r := record{punctuation: style.punctuation, size: o.size}
	terms := map[string]*term.Term{}
	for _, name := range o.names {
		p, e := o.properties[name], term.Nothing
		if p.declared || p.required {
			e = style.member(name, c.member(o, name))
		}
		if e != term.Nothing {
			terms[name] = e
		} else if p.required {
			return term.Nothing
		}
	}
	var names []string
	names, r.ordered = memberOrder(o, terms, style)
	for _, name := range names {
		r.named = append(r.named, namedMember{terms[name], o.properties[name].required})
	}

	// A model that may invent keys does so, though it has not been asked to. So an object that lists its properties
	// gets others only where the schema invites them, or needs them for its size.
	keys := regular.All
	if o.invited != nil {
		keys = o.invited
	} else if o.listed {
		keys = regular.Nothing
	}
	return c.prefer(choice{"keys", o, style.manner},
		func() *term.Term { return c.writeRecord(r, o, keys, style) },
		func() *term.Term { return c.writeRecord(r, o, regular.All, style) })
}

// memberOrder returns the names that have terms, and whether they must come in that order. They must if one list of
// properties has them all: authors put a field for reasoning before the one for its result.
func memberOrder(o *object, terms map[string]*term.Term, style objectStyle) (names []string, ordered bool) {
	if style.manner == canonical {
		return slices.Sorted(maps.Keys(terms)), true
	}
	absent := func(name string) bool { return terms[name] == nil }
	names = slices.DeleteFunc(slices.Clone(o.order), absent)
	if len(names) == len(terms) {
		return names, style.manner == inOrder
	}
	return slices.DeleteFunc(slices.Clone(o.names), absent), false
}

// writeRecord gives a record its further members, with some keys, and starts it.
func (c *Compiler) writeRecord(r record, o *object, keys *regular.Expr, style objectStyle) *term.Term {
	r.mostFurther = regular.Unbounded
	switch {
	case style.colon == nil || style.manner == canonical && len(r.named) > 0:
		keys = regular.Nothing
	case style.manner == canonical:
		r.mostFurther = 1 // Two in a free order would be two texts for one value.
	}
	for _, group := range c.furtherMembers(o, keys) {
		if value := c.write(group.value, style.manner); value != term.Nothing {
			key := c.writeKeys(group.keys, canonical)
			r.further = append(r.further, furtherMember{key, c.t.Cat(style.colon, value)})
		}
	}
	start := recordState{record: &r, closed: string(make([]byte, (len(r.named)+7)/8))}
	left := start.left()
	if !start.canFinish(c.t, left) {
		return term.Nothing
	}
	return c.t.Cat(r.open, start.term(c.t, left))
}
