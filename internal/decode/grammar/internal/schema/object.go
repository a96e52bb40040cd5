package schema

import (
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// object is a shape of objects.
type object struct {
	size counts
	// names are the keys of properties, in the order in which they were met.
	names      []string
	properties map[string]property
	// Every member whose key a rule of each has must match that rule, and some member must match each rule of some.
	each, some []memberRule

	// The rest says what an answer is steered to, among the objects that are valid.

	// order is the longest list of the keyword properties, and listed says whether there was one.
	order  []string
	listed bool
	// invited are the further keys that the schema asks for in so many words, or nil.
	invited *regular.Expr
}

type property struct {
	value    *formula
	required bool
	// declared is false for a name that only a negation has brought in.
	declared bool
}

type memberRule struct {
	keys  *regular.Expr
	value *formula
}

var anyObject = &object{size: anyCount}

func (o *object) with(name string, p property) *object {
	if o.properties == nil {
		o.properties = map[string]property{}
	}
	if _, known := o.properties[name]; !known {
		o.names = append(o.names, name)
	}
	o.properties[name] = p
	return o
}

// member returns what the value of a key must match.
func (c *Compiler) member(o *object, name string) *formula {
	var parts []*formula
	if p, ok := o.properties[name]; ok {
		parts = append(parts, p.value)
	}
	for _, rule := range o.each {
		if c.r.Matches(rule.keys, name) {
			parts = append(parts, rule.value)
		}
	}
	return c.and(parts...)
}

func (c *Compiler) intersectObjects(a, b *object) *object {
	c.meter.Spend(1)
	if a == anyObject {
		return b
	}
	if b == anyObject {
		return a
	}
	if a.size.intersect(b.size).empty() || c.forbidsRequired(a, b) || c.forbidsRequired(b, a) {
		return nil
	}
	c.meter.Spend(2*work.Node + 5*(len(a.names)+len(b.names)) + len(a.each) + len(b.each) + len(a.some) + len(b.some))
	both := &object{
		size: a.size.intersect(b.size), names: slices.Clone(a.names), properties: maps.Clone(a.properties),
		each: once(slices.Concat(a.each, b.each)), some: once(slices.Concat(a.some, b.some)),
		order: a.order, listed: a.listed || b.listed, invited: a.invited,
	}
	if len(b.order) > len(a.order) {
		both.order = b.order
	}
	if a.invited == nil {
		both.invited = b.invited
	} else if b.invited != nil {
		both.invited = c.r.Or(a.invited, b.invited)
	}
	for _, name := range b.names {
		p := b.properties[name]
		if other, ok := a.properties[name]; ok {
			p = property{c.and(p.value, other.value), p.required || other.required, p.declared || other.declared}
		}
		both.with(name, p)
	}
	return both
}

// forbidsRequired reports whether a property that one shape requires plainly can have no value in both. That is how
// the branches of a union are told apart.
func (c *Compiler) forbidsRequired(a, b *object) bool {
	return slices.ContainsFunc(a.names, func(name string) bool {
		c.meter.Spend(1)
		if !a.properties[name].required {
			return false
		}
		other := c.member(b, name)
		return other != c.anything && c.plainlyEmpty(c.and(c.member(a, name), other))
	})
}

// memberCount is minProperties and maxProperties.
func (c *Compiler) memberCount(size counts) *formula {
	return c.objectsIn(&object{size: size}, func() (breaches []*object) {
		for _, other := range size.outside() {
			breaches = append(breaches, &object{size: other})
		}
		return breaches
	})
}

func (c *Compiler) objectWith(name string, p property) *object {
	c.meter.Spend(2 * work.Node)
	return (&object{size: anyCount}).with(name, p)
}

// properties is the keyword of that name.
func (c *Compiler) properties(names []string, parts []*formula) *formula {
	o := &object{size: anyCount, order: names, listed: true}
	for i, name := range names {
		o.with(name, property{value: parts[i], declared: true})
	}
	return c.objectsIn(o, func() (breaches []*object) {
		for i, name := range names {
			if parts[i] != c.anything {
				breaches = append(breaches, c.objectWith(name, property{value: c.not(parts[i]), required: true}))
			}
		}
		return breaches
	})
}

// requiring is required.
func (c *Compiler) requiring(names []string) *formula {
	c.meter.Spend(5 * len(names))
	o := &object{size: anyCount}
	for _, name := range names {
		o.with(name, property{value: c.anything, required: true, declared: true})
	}
	return c.objectsIn(o, func() (breaches []*object) {
		for _, name := range o.names {
			breaches = append(breaches, c.objectWith(name, property{value: c.nothing}))
		}
		return breaches
	})
}

// membersIn says that the members with some keys match a formula: it is patternProperties and additionalProperties.
func (c *Compiler) membersIn(keys language, value *formula) *formula {
	o := &object{size: anyCount, each: []memberRule{{keys.wide, value}}, invited: keys.narrow}
	if value == c.nothing {
		o.invited = nil
	}
	return c.objectsIn(o, func() []*object {
		return []*object{{size: anyCount, some: []memberRule{{keys.narrow, c.not(value)}}}}
	})
}

// propertyNames is the keyword of that name. It is an expansion's work, since the names' keywords are not yet read.
func (c *Compiler) propertyNames(names *formula) *formula {
	return c.add(formula{op: opNames, names: names})
}

// onlyNames returns the formula of propertyNames, once the document is read.
func (c *Compiler) onlyNames(names *formula) *formula {
	return c.membersIn(c.complementOf(c.expand(names, true).strings), c.nothing)
}
