package schema

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// maxIndent bounds white space, with which a model would otherwise fill its answer.
const maxIndent = 32

// Space matches nothing, a space, or a line's end and an indent.
func Space(t *term.Table) *term.Term {
	indent := t.Repeat(t.Or(t.Text(" "), t.Text("\t"), t.Text("\n")), 0, maxIndent)
	return t.Or(term.Empty, t.Text(" "), t.Cat(t.Text("\n"), indent))
}

// manner is a way to write JSON.
type manner uint8

const (
	// inOrder has an object's properties in the order of the schema.
	inOrder manner = iota
	anyOrder
	// canonical has one text for each value, so that the items of a list can be kept distinct by their texts.
	canonical
)

// spelled is a formula to be written.
type spelled struct {
	*formula
	manner manner
}

// writer is what a Compiler keeps while it writes terms.
//
// A recursive schema may have no value at all, as when an object requires itself. So a formula that is met within
// itself is first taken to have none. If it then turns out to have one, everything is written again, with a rule there.
type writer struct {
	terms     map[spelled]*term.Term
	inhabited map[spelled]bool
	// open has the formulas that are being written, with their rules once they have needed one.
	open map[spelled]*term.Term
	// doubted are those that were taken to have no value.
	doubted []spelled
	// uniqueLists can be checked only when all rules are defined.
	uniqueLists []*list
	// fellBack has the choices of prefer that have needed their second term.
	fellBack map[choice]bool
	// witnessed keeps the results of witnesses, so that each pass sees the same shapes.
	witnessed map[*object][]*object
}

func newWriter() writer {
	return writer{
		terms: map[spelled]*term.Term{}, inhabited: map[spelled]bool{}, fellBack: map[choice]bool{},
		witnessed: map[*object][]*object{},
	}
}

// settle runs a piece of writing until nothing in it was wrongly doubted.
func (c *Compiler) settle(write func() *term.Term) (e *term.Term) {
	for {
		c.open, c.doubted, c.uniqueLists = map[spelled]*term.Term{}, nil, nil
		wrong := false
		err := c.meter.Guard(func() {
			e = write()
			wrong = slices.ContainsFunc(c.doubted, func(s spelled) bool { return c.inhabited[s] })
			for i := 0; i < len(c.uniqueLists) && !wrong; i++ {
				c.uniqueLists[i].checkUnique(c.t)
			}
		})
		if err == nil && !wrong {
			return e
		}
		c.terms = map[spelled]*term.Term{}
		if err != nil {
			work.Fail("%w", err)
		}
	}
}

// write returns the term of a formula's values, which is Nothing if it has none.
func (c *Compiler) write(f *formula, m manner) *term.Term {
	s := spelled{f, m}
	if e, ok := c.terms[s]; ok {
		return e
	}
	if rule, isOpen := c.open[s]; isOpen {
		if !c.inhabited[s] {
			c.doubted = append(c.doubted, s)
			return term.Nothing
		}
		if rule == nil {
			c.open[s] = c.t.Rule(false)
		}
		return c.open[s]
	}
	c.meter.Enter()
	c.open[s] = nil
	v := c.expand(f, false)
	e := c.prefer(choice{"types", v, m},
		func() *term.Term { return c.writeTypes(v, v.meant, m) },
		func() *term.Term { return c.writeTypes(v, allTypes&^v.meant, m) })
	if rule := c.open[s]; rule != nil {
		rule.Define(e)
	}
	delete(c.open, s)
	c.terms[s], c.inhabited[s] = e, e != term.Nothing
	c.meter.Leave()
	return e
}

// choice names one use of prefer.
type choice struct {
	about   string
	subject any
	manner  manner
}

// prefer returns the first term, and falls back on the second if that is Nothing. Once it has, it keeps the second in
// later passes, since that may be all that ends a recursion.
func (c *Compiler) prefer(key choice, first, second func() *term.Term) *term.Term {
	e := first()
	if e != term.Nothing && !c.fellBack[key] {
		return e
	}
	other := second()
	c.fellBack[key] = c.fellBack[key] || other != term.Nothing
	return c.t.Or(e, other)
}

func (c *Compiler) writeTypes(v *values, among types, m manner) *term.Term {
	t := c.t
	choices := []*term.Term{c.writeWords(v.words&among, m)}
	if among&typeNumber != 0 {
		for _, n := range v.numbers {
			choices = append(choices, c.writeNumber(n, m))
		}
	}
	if among&typeString != 0 {
		choices = append(choices, c.writeString(v.strings.narrow, m))
	}
	if among&typeArray != 0 {
		for _, a := range v.arrays {
			choices = append(choices, c.writeArray(a, m))
		}
	}
	if among&typeObject != 0 {
		choices = append(choices, c.writeObjects(v.objects, c.jsonStyle(m)))
	}
	return t.Or(choices...)
}

// punctuation is what stands around the items of an array or the members of an object.
type punctuation struct {
	// first comes before the first item and between before each later one. After the last comes end.
	open, first, between, end *term.Term
}

func (c *Compiler) punctuate(brackets string, m manner) punctuation {
	t := c.t
	p := punctuation{open: t.Text(brackets[:1]), first: term.Empty, between: t.Text(", "), end: t.Text(brackets[1:])}
	if m != canonical {
		space := Space(t)
		p.first, p.between, p.end = space, t.Cat(t.Text(","), space), t.Cat(space, p.end)
	}
	return p
}

func (p punctuation) before(count int) *term.Term {
	if count == 0 {
		return p.first
	}
	return p.between
}

// explain says which part of a schema has no value, by following the properties that are required.
func (c *Compiler) explain(f *formula, m manner) string {
	for seen := map[*formula]bool{}; !seen[f]; {
		seen[f] = true
		for _, o := range c.expand(f, false).objects {
			for _, name := range o.names {
				value := c.member(o, name)
				if o.properties[name].required && value != c.nothing && c.terms[spelled{value, m}] == term.Nothing {
					f = value
				}
			}
		}
	}
	var keywords []string
	for _, part := range append([]*formula{f}, f.operands...) {
		keywords = append(keywords, part.keywords...)
	}
	what := "the schema"
	if len(keywords) == 1 {
		what = "the keyword " + keywords[0]
	} else if len(keywords) > 1 {
		what = "the keywords " + strings.Join(once(keywords), ", ") + " together"
	}
	return fmt.Sprintf("no value that can be written satisfies %s, at %.200s", what, f.place())
}
