package schema

import (
	"github.com/zenlm/zq/internal/grammar/internal/regular"
	"github.com/zenlm/zq/internal/grammar/internal/term"
	"github.com/zenlm/zq/internal/grammar/internal/work"
)

// Schema is a set of JSON values that has been read and found to have some.
type Schema struct{ spelled spelled }

// Read returns the schema of a document, as pyjson.Parse gives one. If it is not strict, a keyword that cannot be held
// is passed over, and a document that cannot be held at all is any value.
func (c *Compiler) Read(document any, strict bool) Schema {
	return c.readWithin(spelled{c.anything, inOrder}, document, strict)
}

// ReadArguments is Read for the parameters of a tool, which are an object, and none unless the document names some.
// Their keys come in any order, since a model has its own habits in a call.
func (c *Compiler) ReadArguments(document any, strict bool) Schema {
	return c.readWithin(spelled{c.and(c.ofTypes(typeObject), c.properties(nil, nil)), anyOrder}, document, strict)
}

func (c *Compiler) readWithin(outer spelled, document any, strict bool) Schema {
	s := Schema{outer}
	err := c.meter.Guard(func() {
		s.spelled.formula = c.and(c.read(document, strict), outer.formula)
		if c.JSON(s) == term.Nothing {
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

// JSON matches a schema's values.
func (c *Compiler) JSON(s Schema) *term.Term {
	return c.settle(func() *term.Term { return c.write(s.spelled.formula, s.spelled.manner) })
}

// offered returns a schema's values, and the types of them that JSON writes.
func (c *Compiler) offered(s Schema) (*values, types) {
	c.JSON(s)
	v := c.expand(s.spelled.formula, false)
	if c.fellBack[choice{"types", v, s.spelled.manner}] {
		return v, allTypes
	}
	return v, v.meant
}

// NonString matches a schema's values that are no strings.
func (c *Compiler) NonString(s Schema) *term.Term {
	v, among := c.offered(s)
	return c.settle(func() *term.Term { return c.writeTypes(v, among&^typeString, s.spelled.manner) })
}

// Strings returns a schema's values that are strings.
func (c *Compiler) Strings(s Schema) *regular.Expr {
	v, among := c.offered(s)
	if among&typeString == 0 {
		return regular.Nothing
	}
	return v.strings.narrow
}

// Members matches the named properties of a schema's objects in any order, each as member spells it.
func (c *Compiler) Members(s Schema, separator string, member func(name string, value Schema) *term.Term) *term.Term {
	return c.writeObjects(c.expand(s.spelled.formula, false).objects, objectStyle{
		punctuation: punctuation{term.Empty, term.Empty, c.t.Text(separator), term.Empty},
		manner:      anyOrder,
		member: func(name string, f *formula) *term.Term {
			value := Schema{spelled{f, anyOrder}}
			if c.JSON(value) == term.Nothing {
				return term.Nothing
			}
			return member(name, value)
		},
	})
}
