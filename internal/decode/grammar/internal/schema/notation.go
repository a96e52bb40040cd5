package schema

import (
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

// Notation says how values depart from JSON, as they do in the calls of some models. The zero value is JSON.
type Notation struct {
	// PythonWords allows True, False and None too, and SingleQuotes allows Python's other way to write a string.
	PythonWords, SingleQuotes bool
	// Quote, if not empty, may stand on both sides of a string, which then has no escapes. A key that is one word
	// is bare.
	Quote string
	// Avoid, if not empty, is a text that no string holds.
	Avoid string
}

var words = []struct {
	types
	json, python string
}{{typeNull, "null", "None"}, {typeTrue, "true", "True"}, {typeFalse, "false", "False"}}

func (c *Compiler) writeWords(among types, m manner) *term.Term {
	var choices []*term.Term
	for _, word := range words {
		if among&word.types == 0 {
			continue
		}
		choices = append(choices, c.t.Text(word.json))
		if c.notation.PythonWords && m != canonical {
			choices = append(choices, c.t.Text(word.python))
		}
	}
	return c.t.Or(choices...)
}

func (c *Compiler) writeString(e *regular.Expr, m manner) *term.Term {
	t, n := c.t, c.notation
	if n.Avoid != "" {
		e = c.r.And(e, c.r.Not(c.r.Containing(c.r.Literal(n.Avoid))))
	}
	quoted := func(quote string, encoding term.Encoding) *term.Term {
		return t.Cat(t.Text(quote), t.Chars(e, encoding), t.Text(quote))
	}
	switch {
	case n.Quote != "" && m == canonical:
		return t.Cat(t.Text(n.Quote), t.EndedBy(e, n.Quote))
	case n.Quote != "":
		return t.Or(t.Cat(t.Text(n.Quote), t.EndedBy(e, n.Quote)), quoted(`"`, term.JSON))
	case m == canonical:
		return quoted(`"`, term.CanonicalJSON)
	case n.SingleQuotes:
		return t.Or(quoted(`"`, term.JSON), quoted(`'`, term.SingleQuoted))
	}
	return quoted(`"`, term.JSON)
}

var bareChars = regular.NewClass(
	regular.Range{Low: '-', High: '.'}, regular.Range{Low: '0', High: '9'}, regular.Range{Low: 'A', High: 'Z'},
	regular.Range{Low: '_', High: '_'}, regular.Range{Low: 'a', High: 'z'})

// writeKeys matches some keys of an object.
func (c *Compiler) writeKeys(keys *regular.Expr, m manner) *term.Term {
	if c.notation.Quote == "" {
		return c.writeString(keys, m)
	}
	bare := c.r.Repeat(c.r.Char(bareChars), 1, regular.Unbounded)
	return c.t.Or(c.t.Chars(c.r.And(keys, bare), term.UTF8), c.writeString(c.r.And(keys, c.r.Not(bare)), m))
}

// writeKey matches one key. Most are plain text, which costs less than a language of one string.
func (c *Compiler) writeKey(name string, m manner) *term.Term {
	n := c.notation
	isBare := name != "" && !strings.ContainsFunc(name, func(r rune) bool { return !bareChars.Has(r) })
	key, _ := pyjson.Dump(name, pyjson.Style{}) // Any string can be written.
	switch {
	case n == Notation{}:
		return c.t.Text(key)
	case !isBare:
		return c.writeKeys(c.r.Literal(name), m)
	case n.Quote != "":
		return c.t.Text(name)
	case n.SingleQuotes && m != canonical:
		return c.t.Or(c.t.Text(key), c.t.Text("'"+name+"'"))
	}
	return c.t.Text(key)
}
