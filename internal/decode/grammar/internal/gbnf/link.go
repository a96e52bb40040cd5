package gbnf

import (
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

type kind uint8

const (
	terminal kind = iota
	sequence
	choice
	repeat
	rule
)

// node is a part of a grammar as it is written. A rule's one part is its body.
type node struct {
	kind        kind
	parts       []*node
	name        string
	least, most int
	term        *term.Term
}

// link makes terms of a grammar's nodes. A rule that can never end is left out, since it would be a dead end.
func link(t *term.Table, root *node, nodes []*node) *term.Term {
	for _, n := range nodes {
		if n.kind == rule && n.parts == nil {
			work.Fail("the grammar uses the rule %.60s, and does not define it", n.name)
		}
	}
	if root == nil {
		work.Fail("the grammar has no rule root")
	}
	nullable := holders(nodes, (*term.Term).Nullable)
	productive := holders(nodes, func(e *term.Term) bool { return e != term.Nothing })
	check := &recursionCheck{meter: t.Meter, nullable: nullable, open: map[*node]bool{}}
	for _, n := range nodes {
		if n.kind == rule {
			check.visit(n)
			n.term = term.Nothing
			if productive[n] {
				n.term = t.Rule(nullable[n])
			}
		}
	}
	if !productive[root] {
		work.Fail("the grammar's rule root matches no text: it never ends, or needs an empty class")
	}
	// Parts come before the nodes that have them, but for rules.
	for _, n := range nodes {
		n.build(t)
	}
	for _, n := range nodes {
		if n.kind == rule && productive[n] {
			n.term.Define(n.parts[0].term)
		}
	}
	return root.term
}

func (n *node) build(t *term.Table) {
	parts := make([]*term.Term, len(n.parts))
	for i, part := range n.parts {
		parts[i] = part.term
	}
	switch n.kind {
	case sequence:
		n.term = t.Cat(parts...)
	case choice:
		n.term = t.Or(parts...)
	case repeat:
		n.term = t.Repeat(parts[0], n.least, n.most)
	}
}

// holders returns the nodes that match a text whose terminals all have a property, in linear time.
func holders(nodes []*node, holds func(*term.Term) bool) map[*node]bool {
	users, waiting := map[*node][]*node{}, map[*node]int{}
	var found []*node
	for _, n := range nodes {
		for _, part := range n.parts {
			users[part] = append(users[part], n)
		}
		switch {
		case n.kind == sequence:
			waiting[n] = len(n.parts)
		case n.kind == terminal && holds(n.term), n.kind == repeat && n.least == 0:
		default:
			waiting[n] = 1
		}
		if waiting[n] == 0 {
			found = append(found, n)
		}
	}
	result := map[*node]bool{}
	for i := 0; i < len(found); i++ {
		result[found[i]] = true
		for _, user := range users[found[i]] {
			waiting[user]--
			if waiting[user] == 0 {
				found = append(found, user)
			}
		}
	}
	return result
}

// recursionCheck refuses a rule that may begin with itself, as llama.cpp does.
type recursionCheck struct {
	meter    *work.Meter
	nullable map[*node]bool
	// open is true for the nodes that are being visited, and false for those that have been.
	open map[*node]bool
}

func (c *recursionCheck) visit(n *node) {
	open, seen := c.open[n]
	if open {
		work.Fail("the grammar's rule %.60s is left recursive: write it with * or +", n.name)
	}
	if seen {
		return
	}
	c.meter.Enter()
	c.open[n] = true
	for _, part := range n.parts {
		c.visit(part)
		if n.kind == sequence && !c.nullable[part] {
			break
		}
	}
	c.open[n] = false
	c.meter.Leave()
}
