// Package grammar holds a model's output to a JSON Schema. A grammar is a network of
// nodes over bytes, with calls for nested values. A matcher follows all its paths at once,
// and remembers the sets of paths that it has met, so that most bytes cost one lookup. It
// imports pyjson.
package grammar

import (
	"errors"
	"fmt"
)

// maxNodes limits a grammar, in which each counted repetition is written out.
const maxNodes = 1 << 19

var errTooLarge = fmt.Errorf("the schema needs more than %d states: lower its counts and lengths", maxNodes)

// Place is a node. A grammar is built from its end: each part takes the place that follows it.
type Place int32

// End is where a text, or a nested value, is complete.
const End Place = 0

type node struct {
	// A node takes a byte from low to high, or calls a rule, and goes on to next; or it
	// has choices.
	low, high byte
	takes     bool
	call      Place
	next      Place
	choices   []Place
}

// Builder makes a grammar. It keeps its first error.
type Builder struct {
	nodes []node
	rules []Place
	err   error
	// shared are the rules that any schema may need, by name.
	shared map[string]Place
}

// NewBuilder returns an empty Builder.
func NewBuilder() *Builder { return &Builder{nodes: []node{End: {}}, shared: map[string]Place{}} }

func (b *Builder) fail(err error) {
	if b.err == nil {
		b.err = err
	}
}

func (b *Builder) add(n node) Place {
	if len(b.nodes) == maxNodes {
		b.fail(errTooLarge)
		return maxNodes - 1
	}
	b.nodes = append(b.nodes, n)
	return Place(len(b.nodes) - 1)
}

func (b *Builder) between(low, high byte, next Place) Place {
	return b.add(node{low: low, high: high, takes: true, next: next})
}

// Text takes exactly some text.
func (b *Builder) Text(text string, next Place) Place {
	for i := len(text) - 1; i >= 0; i-- {
		next = b.between(text[i], text[i], next)
	}
	return next
}

// Either takes any one of some paths.
func (b *Builder) Either(choices ...Place) Place { return b.add(node{choices: choices}) }

// set gives its choices to an Either that had to exist before them.
func (b *Builder) set(either Place, choices ...Place) Place {
	b.nodes[either].choices = choices
	return either
}

// Repeat takes from least to most of a part; a most below 0 is no limit.
func (b *Builder) Repeat(least, most int, part func(next Place) Place, next Place) Place {
	start := next
	if most < 0 {
		start = b.Either()
		b.set(start, part(start), next)
	}
	for count := most; count > least && b.err == nil; count-- {
		start = b.Either(part(start), next)
	}
	for ; least > 0 && b.err == nil; least-- {
		start = part(start)
	}
	return start
}

// Until takes any text up to and including the first occurrence of a marker, whose first
// byte must not recur in it.
func (b *Builder) Until(marker string, next Place) Place {
	states := make([]Place, len(marker), len(marker)+1)
	for i := range states {
		states[i] = b.Either()
	}
	states = append(states, next)
	for i := range marker {
		low, high := min(marker[0], marker[i]), max(marker[0], marker[i])
		b.set(states[i], b.Text(marker[i:i+1], states[i+1]), b.Text(marker[:1], states[1]),
			b.between(0, low-1, states[0]), b.between(low+1, high-1, states[0]), b.between(high+1, 0xff, states[0]))
	}
	return states[0]
}

// rule takes a nested value, which is built once for its name and so may contain itself.
func (b *Builder) rule(names map[string]Place, name string, build func() Place, next Place) Place {
	start, ok := names[name]
	if !ok {
		start = b.Either()
		names[name], b.rules = start, append(b.rules, start)
		b.set(start, build())
	}
	return b.add(node{call: start, next: next})
}

// Once returns a way to take a part, which is not empty, at any number of places for the price of one.
func (b *Builder) Once(part func(next Place) Place) func(next Place) Place {
	own := map[string]Place{}
	return func(next Place) Place { return b.rule(own, "", func() Place { return part(End) }, next) }
}

// Grammar is safe for concurrent use.
type Grammar struct {
	nodes []node
	start Place
}

// Build returns the grammar that begins at a place.
func (b *Builder) Build(start Place) (*Grammar, error) {
	const entered, left = 1, 2
	marks := make([]byte, len(b.nodes))
	var visit func(p Place)
	visit = func(p Place) {
		if marks[p] == entered && b.nodes[p].call != End {
			b.fail(errors.New("a $ref leads back to itself without any object or array between"))
		}
		if marks[p] != 0 {
			return
		}
		marks[p] = entered
		if call := b.nodes[p].call; call != End {
			if marks[call] == entered {
				visit(p)
			}
			visit(call)
		}
		for _, choice := range b.nodes[p].choices {
			visit(choice)
		}
		marks[p] = left
	}
	for _, rule := range b.rules {
		visit(rule)
	}
	return &Grammar{b.nodes, start}, b.err
}
