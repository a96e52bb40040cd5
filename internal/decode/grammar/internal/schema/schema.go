package schema

import (
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// Schema is a set of JSON values that has been read and found to have some.
type Schema struct {
	compiler *Compiler
	spelled  spelled
}

// Read returns the schema of a document, as pyjson.Parse gives one.
func (c *Compiler) Read(document any) Schema {
	return c.readWithin(spelled{c.anything, inOrder}, document, true)
}

// ReadArguments is Read for the parameters of a tool, which are an object, and none unless the document names some.
// Their keys come in any order, since a model has its own habits in a call. Unless it is strict, a keyword that
// cannot be held is passed over, and a document that cannot be held at all is any object.
func (c *Compiler) ReadArguments(document any, strict bool) Schema {
	return c.readWithin(spelled{c.and(c.ofTypes(typeObject), c.properties(nil, nil)), anyOrder}, document, strict)
}

func (c *Compiler) readWithin(outer spelled, document any, strict bool) Schema {
	s := Schema{c, outer}
	err := c.meter.Guard(func() {
		s.spelled.formula = c.and(c.read(document, strict), outer.formula)
		if Values(s) == term.Nothing {
			work.Fail("%s", c.explain(s.spelled.formula, outer.manner))
		}
	})
	if err != nil && strict {
		work.Fail("%w", err)
	}
	if err != nil {
		s.spelled.formula = c.and(outer.formula, c.membersIn(exactly(regular.All), c.anything))
	}
	return s
}

// Values matches a schema's values, in its compiler's notation.
func Values(s Schema) *term.Term {
	c := s.compiler
	return c.settle(func() *term.Term { return c.write(s.spelled.formula, s.spelled.manner) })
}

// offered returns a schema's values, and the types of them that Values writes.
func offered(s Schema) (*values, types) {
	c := s.compiler
	Values(s)
	v := c.expand(s.spelled.formula, false)
	if c.fellBack[choice{"types", v, s.spelled.manner}] {
		return v, allTypes
	}
	return v, v.meant
}

var jsonTypes = map[string]types{
	"null": typeNull, "boolean": typeTrue | typeFalse, "number": typeNumber, "string": typeString,
	"array": typeArray, "object": typeObject,
}

// OfType matches those of a schema's values that have one of JSON's six types.
func OfType(s Schema, name string) *term.Term {
	c := s.compiler
	v, among := offered(s)
	return c.settle(func() *term.Term { return c.writeTypes(v, among&jsonTypes[name], s.spelled.manner) })
}

// Strings returns a schema's values that are strings.
func Strings(s Schema) *regular.Expr {
	v, among := offered(s)
	if among&typeString == 0 {
		return regular.Nothing
	}
	return v.strings.narrow
}

// part is the schema of a member or an item, unless that has no value.
func (c *Compiler) part(f *formula) (s Schema, ok bool) {
	s = Schema{c, spelled{f, anyOrder}}
	return s, Values(s) != term.Nothing
}

// Members matches the named properties of a schema's objects in any order, each as member spells it.
func Members(s Schema, separator string, member func(name string, value Schema) *term.Term) *term.Term {
	c := s.compiler
	v, among := offered(s)
	if among&typeObject == 0 {
		return term.Nothing
	}
	return c.writeObjects(v.objects, objectStyle{
		punctuation: punctuation{term.Empty, term.Empty, c.t.Text(separator), term.Empty},
		manner:      anyOrder,
		member: func(name string, f *formula) *term.Term {
			if value, ok := c.part(f); ok {
				return member(name, value)
			}
			return term.Nothing
		},
	})
}

// Items matches the items of a schema's arrays, each as item spells it. It has only the arrays whose items are all
// of one schema, and independent of each other.
func Items(s Schema, item func(value Schema) *term.Term) *term.Term {
	c := s.compiler
	v, among := offered(s)
	var choices []*term.Term
	for _, a := range v.arrays {
		if among&typeArray == 0 || len(a.prefix) > 0 || len(a.quotas) > 0 || a.unique || a.repeats {
			continue
		}
		each := term.Nothing
		if value, ok := c.part(c.item(a, 0)); ok {
			each = item(value)
		}
		choices = append(choices, c.t.Repeat(each, a.length.least, a.length.most))
	}
	return c.t.Or(choices...)
}
