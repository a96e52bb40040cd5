package grammar

import (
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/schema"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

type (
	// Schema is a set of values within one Builder.
	Schema = schema.Schema
	// Notation says how values depart from JSON, as they do in the calls of some models.
	Notation = schema.Notation
)

func (b *Builder) compiler(n Notation) *schema.Compiler {
	if b.compilers[n] == nil {
		b.compilers[n] = schema.NewCompiler(b.table, n)
	}
	return b.compilers[n]
}

// JSON takes a value that satisfies a JSON Schema, as pyjson.Parse returns one. What cannot be held is an error.
func (b *Builder) JSON(document any, next Place) Place {
	return b.before(next, func() *term.Term { return schema.Values(b.compiler(Notation{}).Read(document)) })
}

// Arguments reads the parameters of a tool. They are an object whose keys come in any order. What cannot be held is
// an error if strict, and otherwise passed over.
func (b *Builder) Arguments(document any, strict bool, n Notation) (s Schema) {
	b.try(func() { s = b.compiler(n).ReadArguments(document, strict) })
	return s
}

// Value takes a value of a schema, in its notation.
func (b *Builder) Value(s Schema, next Place) Place {
	return b.before(next, func() *term.Term { return schema.Values(s) })
}

// ValueOfType is Value for one of the types null, boolean, number, string, array and object.
func (b *Builder) ValueOfType(s Schema, name string, next Place) Place {
	return b.before(next, func() *term.Term { return schema.OfType(s, name) })
}

// Raw takes a string of a schema without quotes or escapes, unless a regular expression matches all of it.
func (b *Builder) Raw(s Schema, except string, next Place) Place {
	r := b.table.Regular
	return b.before(next, func() *term.Term {
		if b.exceptions[except] == nil {
			b.exceptions[except] = r.Not(r.Parse(except, regular.Wide))
		}
		return b.table.Chars(r.And(schema.Strings(s), b.exceptions[except]), term.UTF8)
	})
}

// Members takes the named properties of an object of a schema, as member spells them, with a separator between. They
// come in any order and at most once, and the required ones are all there.
func (b *Builder) Members(s Schema, separator string, member func(name string, value Schema) Place, next Place) Place {
	return b.before(next, func() *term.Term {
		return schema.Members(s, separator, func(name string, value Schema) *term.Term {
			return member(name, value).term()
		})
	})
}

// Items takes the items of a plain array of a schema, as item spells them. It takes no tuples or sets.
func (b *Builder) Items(s Schema, item func(value Schema) Place, next Place) Place {
	return b.before(next, func() *term.Term {
		return schema.Items(s, func(value Schema) *term.Term { return item(value).term() })
	})
}
