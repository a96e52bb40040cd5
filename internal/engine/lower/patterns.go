package lower

import (
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
)

// Patterns finds the runs of operations that back ends fuse. A pattern never hides a value that
// is given, wanted or visible, or that something outside it reads.
type Patterns struct {
	given, exposed, needed []bool // by node ID
}

func newPatterns(part Part) Patterns {
	count := len(part.Block.Nodes)
	p := Patterns{make([]bool, count), make([]bool, count), make([]bool, count)}
	for _, n := range part.Given {
		p.given[n.ID] = true
	}
	for _, n := range slices.Concat(part.Given, part.Wanted, part.Visible) {
		p.exposed[n.ID] = true
	}
	for _, n := range part.Wanted {
		p.needed[n.ID] = true
	}
	for _, n := range slices.Backward(part.Block.Nodes) {
		for _, input := range n.Inputs {
			p.needed[input.ID] = p.needed[input.ID] || p.computes(n)
		}
	}
	return p
}

func (p Patterns) computes(n *graph.Node) bool { return p.needed[n.ID] && !p.given[n.ID] }

// Readers returns the node's readers that the part computes.
func (p Patterns) Readers(n *graph.Node) []*graph.Node {
	return slices.DeleteFunc(slices.Clone(n.Readers), func(reader *graph.Node) bool { return !p.computes(reader) })
}

// Private reports whether a value matters only to its one reader.
func (p Patterns) Private(n *graph.Node) bool { return !p.exposed[n.ID] && len(p.Readers(n)) == 1 }

// Peel returns n and its first input if n is a private T. Otherwise it returns nil and n.
func Peel[T graph.Op](p Patterns, n *graph.Node) (peeled, rest *graph.Node) {
	if graph.Is[T](n) && p.Private(n) {
		return n, n.Inputs[0]
	}
	return nil, n
}

// Feed is what a product does to a value on its way in. Norm and Dispatch may be nil.
type Feed struct {
	Value, Norm, Dispatch *graph.Node
}

// Feed returns the feed of the Linears that read x. Each product applies the norm anew, which costs
// less than a pass over memory.
func (p Patterns) Feed(x *graph.Node) Feed {
	var f Feed
	if graph.Is[graph.Dispatch](x) && p.onlyMultiplied(x) {
		f.Dispatch, x = x, x.Inputs[0]
	}
	if op, ok := x.Op.(graph.Norm); ok && op.Width == x.Width && p.onlyMultiplied(x) {
		f.Norm, x = x, x.Inputs[0]
	}
	f.Value = x
	return f
}

func (p Patterns) onlyMultiplied(n *graph.Node) bool {
	for _, reader := range p.Readers(n) {
		op, multiplies := reader.Op.(graph.Linear)
		dispatches := graph.Is[graph.Dispatch](reader) && p.onlyMultiplied(reader)
		if !dispatches && (!multiplies || op.Heads > 0) {
			return false
		}
	}
	return !p.exposed[n.ID]
}

// Reads returns the values that a product of the feed needs.
func (f Feed) Reads() []*graph.Node {
	if f.Dispatch != nil {
		return []*graph.Node{f.Value, f.Dispatch.Inputs[1]}
	}
	return []*graph.Node{f.Value}
}

// Siblings returns those of a Linear's that the part computes.
func (p Patterns) Siblings(n *graph.Node) []*graph.Node {
	return slices.DeleteFunc(n.Siblings(), func(sibling *graph.Node) bool { return !p.computes(sibling) })
}

// Gated is Activation(Gate) × Up. Up is nil for a network without a gate.
type Gated struct {
	Activation, Gate, Up *graph.Node
}

// Gated reports whether n is such a product, or an activation alone.
func (p Patterns) Gated(n *graph.Node) (g Gated, ok bool) {
	switch n.Op.(type) {
	case graph.Activation:
		return Gated{Activation: n, Gate: n.Inputs[0]}, true
	case graph.Mul:
		g.Activation, g.Gate = Peel[graph.Activation](p, n.Inputs[0])
		g.Up = n.Inputs[1]
	}
	return g, g.Activation != nil
}

// Term is a value times a constant.
type Term struct {
	Node  *graph.Node
	Scale float32
}

// Terms returns n as a sum, by opening it and the private additions and scales within it. Adding the
// terms in order is not quite the graph's own order, but every back end and every part does so.
func (p Patterns) Terms(n *graph.Node) []Term { return p.appendTerms(nil, n, 1, true) }

func (p Patterns) appendTerms(terms []Term, n *graph.Node, scale float32, open bool) []Term {
	switch op := n.Op.(type) {
	case graph.Scale:
		if open {
			return p.appendTerms(terms, n.Inputs[0], scale*op.Factor, p.Private(n.Inputs[0]))
		}
	case graph.Add:
		if open {
			terms = p.appendTerms(terms, n.Inputs[0], scale, p.Private(n.Inputs[0]))
			return p.appendTerms(terms, n.Inputs[1], scale, p.Private(n.Inputs[1]))
		}
	}
	return append(terms, Term{n, scale})
}

// Placed is the queries or the keys of an Attention: a Value, through a QK-norm and RoPE. Either may be nil.
type Placed struct {
	Value, Norm, RoPE *graph.Node
}

// AttentionInputs is what a kernel takes that normalizes and rotates an Attention's queries and keys in place.
type AttentionInputs struct {
	Queries, Keys Placed
	Reads         []*graph.Node
	Writes        []Write
}

// AttentionInputs returns those of a node.
func (p Patterns) AttentionInputs(n *graph.Node) AttentionInputs {
	op := n.Op.(graph.Attention)
	in := AttentionInputs{Queries: p.placed(n.Inputs[0], op.Heads), Keys: p.placed(n.Inputs[1], op.KVHeads)}
	for i, placed := range []Placed{in.Queries, in.Keys} {
		if placed.Value == n.Inputs[i] {
			in.Reads = append(in.Reads, placed.Value)
		} else {
			in.Writes = append(in.Writes, Write{Node: n.Inputs[i], From: placed.Value})
		}
	}
	in.Reads = append(in.Reads, n.Inputs[2:]...)
	return in
}

// placed peels the QK-norm and RoPE off an Attention's input, which has some heads.
func (p Patterns) placed(x *graph.Node, heads int) Placed {
	var placed Placed
	if op, ok := x.Op.(graph.RoPE); ok && op.Heads == heads {
		placed.RoPE, x = Peel[graph.RoPE](p, x)
	}
	if op, ok := x.Op.(graph.Norm); ok && op.Heads == heads {
		placed.Norm, x = Peel[graph.Norm](p, x)
	}
	placed.Value = x
	return placed
}
