package graph

import (
	"fmt"

	"github.com/zenlm/zq/internal/compute/simd"
)

// Hadamard rotates a row: it multiplies by the signs, and then each block by the Walsh-Hadamard matrix.
// That spreads a huge channel over its block. Inverse takes the two steps in the other order.
type Hadamard struct {
	Block int
	// Signs is nil where all are 1. It is a pointer so that the operation prints briefly.
	Signs   *[]float32
	Inverse bool
}

func (Hadamard) tensors() []string { return nil }

// Apply rotates one row.
func (h Hadamard) Apply(x []float32) {
	if h.Signs != nil && !h.Inverse {
		simd.Multiply(x, *h.Signs)
	}
	simd.Hadamard(x, h.Block)
	if h.Signs != nil && h.Inverse {
		simd.Multiply(x, *h.Signs)
	}
}

// Rotate changes the model into one whose named tensors have rotated rows. The input of such a matrix
// is rotated too, and a row of such a table is rotated back. rotation returns the operation for a width.
func (m *Model) Rotate(names map[string]bool, rotation func(width int) Hadamard) error {
	for i, block := range m.Layers {
		var err error
		m.Layers[i], err = block.rotated(names, rotation)
		if err != nil {
			return err
		}
	}
	if m.Draft != nil {
		var err error
		m.Draft.Layer, err = m.Draft.Layer.rotated(names, rotation)
		if err != nil {
			return err
		}
	}
	for _, n := range m.Embedding.Nodes {
		if op, ok := n.Op.(Embed); ok && names[op.Table] {
			back := rotation(n.Width)
			back.Inverse = true
			m.Embedding = m.Embedding.Insert(n, back)
			break
		}
	}
	if m.Head != nil && names[m.Head.Weight] {
		m.Final = m.Final.Insert(m.Final.Output, rotation(m.Head.Columns))
		if m.Draft != nil {
			m.Draft.rotateStates(rotation(m.Head.Columns))
		}
	}
	return nil
}

// rotated returns a copy of the block. Matrices that read one value share its rotation, and
// so remain a site. Experts' inputs are rotated before they are dispatched.
func (b *Block) rotated(names map[string]bool, rotation func(width int) Hadamard) (*Block, error) {
	var nodes []*Node
	copies, turned := map[*Node]*Node{}, map[*Node]*Node{}
	var rotate func(n *Node) *Node
	rotate = func(n *Node) *Node {
		if turned[n] != nil {
			return turned[n]
		}
		own := &Node{Op: rotation(n.Width), Inputs: []*Node{copies[n]}, Width: n.Width, Routed: n.Routed}
		if Is[Dispatch](n) {
			own.Op, own.Inputs = n.Op, []*Node{rotate(n.Inputs[0]), copies[n.Inputs[1]]}
		}
		nodes, turned[n] = append(nodes, own), own
		return own
	}
	for _, n := range b.Nodes {
		own := &Node{Op: n.Op, Width: n.Width, Routed: n.Routed}
		for _, input := range n.Inputs {
			own.Inputs = append(own.Inputs, copies[input])
		}
		if op, ok := n.Op.(Linear); ok && names[op.Weight] {
			if op.Heads > 0 || op.Router {
				return nil, fmt.Errorf("tensor %s cannot be rotated", op.Weight)
			}
			own.Inputs[0] = rotate(n.Inputs[0])
		}
		nodes, copies[n] = append(nodes, own), own
	}
	return NewBlock(nodes, copies[b.Output]), nil
}
