// Package grammar holds a model's output to a JSON Schema, a GBNF grammar, a regular expression, or any mixture of
// those and literal text. A Builder makes a Grammar, and a Matcher follows one text through it and says which tokens
// may come next. Whatever it allows can be finished, and whatever is finished is valid.
package grammar

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/decode/grammar/internal/gbnf"
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/schema"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// buildBudget is the work that all calls of one Builder may take.
const buildBudget = 1 << 23

// ErrTooComplex is in the error of a constraint that needs more time or memory than it may have.
var ErrTooComplex = work.ErrTooComplex

// Place is all that may follow some point of a text. A grammar is built from its end: each part takes the place that
// follows it.
type Place struct{ rest *term.Term }

// End is where a text is complete.
var End Place

func (p Place) term() *term.Term {
	if p == End {
		return term.Empty
	}
	return p.rest
}

// Possible reports whether any text can follow.
func (p Place) Possible() bool { return p.rest != term.Nothing }

// Builder makes one grammar. It keeps its first error for Build.
type Builder struct {
	table      *term.Table
	compilers  map[Notation]*schema.Compiler
	exceptions map[string]*regular.Expr
	vocabulary *Vocabulary
	err        error
}

// NewBuilder returns an empty Builder whose work ends with a context. The vocabulary may be nil if the grammar is only
// to be tried on texts.
func NewBuilder(ctx context.Context, vocabulary *Vocabulary) *Builder {
	if vocabulary == nil {
		vocabulary = NewVocabulary(nil, nil)
	}
	table := term.NewTable()
	table.Meter.Begin(ctx, buildBudget)
	return &Builder{
		table: table, vocabulary: vocabulary,
		compilers: map[Notation]*schema.Compiler{}, exceptions: map[string]*regular.Expr{},
	}
}

func (b *Builder) try(step func()) {
	if b.err != nil {
		return
	}
	err := b.table.Meter.Guard(step)
	// The step may have called back into the Builder, and failed there first.
	if b.err == nil {
		b.err = err
	}
}

// before returns the place before a part.
func (b *Builder) before(next Place, part func() *term.Term) Place {
	place := Place{term.Nothing}
	b.try(func() { place = Place{b.table.Cat(part(), next.term())} })
	return place
}

// Text takes exactly some text.
func (b *Builder) Text(text string, next Place) Place {
	return b.before(next, func() *term.Term { return b.table.Text(text) })
}

// Either takes any one of some paths.
func (b *Builder) Either(choices ...Place) Place {
	terms := make([]*term.Term, len(choices))
	for i, choice := range choices {
		terms[i] = choice.term()
	}
	return b.before(End, func() *term.Term { return b.table.Or(terms...) })
}

// Choice takes exactly one of some texts.
func (b *Builder) Choice(texts []string, next Place) Place {
	return b.before(next, func() *term.Term { return b.table.Chars(b.table.Regular.Literals(texts), term.UTF8) })
}

// Repeat takes from least to most of a part; a most below 0 is no limit.
func (b *Builder) Repeat(least, most int, part func(next Place) Place, next Place) Place {
	if most < 0 {
		most = term.Unbounded
	}
	body := part(End).term()
	return b.before(next, func() *term.Term { return b.table.Repeat(body, least, most) })
}

// Once returns a way to take a part at any number of places for the price of one.
func (b *Builder) Once(part func(next Place) Place) func(next Place) Place {
	body := part(End).term()
	return func(next Place) Place { return b.before(next, func() *term.Term { return body }) }
}

// Space takes nothing, a space, or a line's end and an indent.
func (b *Builder) Space(next Place) Place {
	return b.before(next, func() *term.Term { return schema.Space(b.table) })
}

// Until takes any text up to and including the first occurrence of a marker.
func (b *Builder) Until(marker string, next Place) Place {
	return b.before(next, func() *term.Term { return b.table.EndedBy(regular.All, marker) })
}

// Regexp takes a text that a regular expression matches from its start to its end.
func (b *Builder) Regexp(pattern string, next Place) Place {
	return b.before(next, func() *term.Term {
		e := b.table.Chars(b.table.Regular.Parse(pattern, regular.Narrow), term.UTF8)
		if e == term.Nothing {
			work.Fail("the pattern %.80q matches no text", pattern)
		}
		return e
	})
}

// GBNF takes a text of the rule root of a grammar in llama.cpp's notation.
func (b *Builder) GBNF(source string, next Place) Place {
	return b.before(next, func() *term.Term { return gbnf.Compile(b.table, source, b.vocabulary) })
}

// After returns what is left of a place once it has taken a text.
func (b *Builder) After(text string, start Place) Place {
	return b.before(End, func() *term.Term { return b.table.After(start.term(), text) })
}

// Err returns the first error so far.
func (b *Builder) Err() error { return b.err }

// Build returns the grammar that begins at a place. The Builder is of no use afterwards.
func (b *Builder) Build(start Place) (*Grammar, error) {
	if b.err != nil {
		return nil, b.err
	}
	if start.term() == term.Nothing {
		return nil, errors.New("no text satisfies the constraint")
	}
	g := newGrammar(b.table, b.vocabulary)
	b.try(func() { g.start = g.position(start.term()) })
	if b.err != nil {
		return nil, b.err
	}
	return g, nil
}
