// Package graph describes what a model computes, as a small static graph for each block.
// The back ends, calibration, folding and gradients all follow from it.
//
// A value has one row of floats for each token. Operations are coarse, and only Attention and a block's
// Recurrent nodes look at other tokens than their own.
package graph

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Model is the blocks of a model, in the order in which a token passes them. What crosses
// from one block to the next is one row for each token, the residual stream, and any Carried floats.
type Model struct {
	// Embedding makes the stream from token ids, and has no Input.
	Embedding *Block
	Layers    []*Block
	// Final makes the final states from the stream.
	Final *Block
	// Head makes the logits from the final states. It is nil in a model that embeds or ranks.
	Head *Linear
	// LogitCap, if not 0, makes each logit x into LogitCap × tanh(x / LogitCap).
	LogitCap float32
	// Carried is the number of floats that Keep and Recall have for each token.
	Carried int
	// Ranker scores a text's pooled state. It is nil in any model that does not rank.
	Ranker *Ranker
	// Draft is nil in a model without an MTP head.
	Draft *Draft
}

// Ranker names the tensors of a classification head. Pooler, which a tanh follows, and the biases may be "".
type Ranker struct {
	Pooler, PoolerBias string
	Weight, Bias       string
}

// Tensors returns the names of all the tensors that the model reads.
func (m *Model) Tensors() map[string]bool {
	var names []string
	for _, block := range slices.Concat([]*Block{m.Embedding, m.Final}, m.Layers, m.Draft.Blocks()) {
		if block == nil { // an MTP head's own file has only its Draft
			continue
		}
		for _, n := range block.Nodes {
			names = append(names, n.Op.tensors()...)
		}
	}
	if m.Head != nil {
		names = append(names, m.Head.tensors()...)
	}
	if r := m.Ranker; r != nil {
		names = append(names, r.Pooler, r.PoolerBias, r.Weight, r.Bias)
	}
	read := make(map[string]bool, len(names))
	for _, name := range names {
		read[name] = true
	}
	delete(read, "")
	return read
}

// Node is an operation, and the value that it makes.
type Node struct {
	// ID is below the number of nodes in the block, and is kept by Block.Insert.
	ID     int
	Op     Op
	Inputs []*Node
	// Width is the number of floats in a row.
	Width int
	// Routed says that there is a row for each pair of a token and one of its experts.
	Routed bool
	// Readers are the nodes that have this one as an input, once for each time that they do.
	Readers []*Node
}

// Is reports whether a node, which may be nil, has an operation of type T.
func Is[T Op](n *Node) bool {
	if n == nil {
		return false
	}
	_, ok := n.Op.(T)
	return ok
}

// String returns the short name of the node's weights, or else that of its operation.
func (n *Node) String() string {
	name := strings.ToLower(strings.TrimPrefix(fmt.Sprintf("%T", n.Op), "graph."))
	switch n.Op.(type) {
	case Embed, Linear, Norm:
		tensor := strings.TrimSuffix(n.Op.tensors()[0], ".weight")
		return cmp.Or(tensor[strings.LastIndex(tensor, ".")+1:], name)
	}
	return name
}

// Block is a graph with one input and one output.
type Block struct {
	// Nodes come after their inputs.
	Nodes         []*Node
	Input, Output *Node
	// A block has at most one Attention and one Route. Each is nil where it has none.
	Attention, Route *Node
	// Recurrent are its Conv, Scan, Pool and CompressedAttention nodes. A block with Attention has none.
	Recurrent []*Node
}

// NewBlock makes a block of those nodes that the output depends on, and of an Input if there is one.
// Each node must come after its inputs, and belong to no other block.
func NewBlock(nodes []*Node, output *Node) *Block {
	live := map[*Node]bool{output: true}
	for _, n := range slices.Backward(nodes) {
		for _, input := range n.Inputs {
			live[input] = live[input] || live[n]
		}
	}
	b := &Block{Output: output}
	for _, n := range nodes {
		if live[n] || Is[Input](n) {
			n.ID = len(b.Nodes)
			b.add(n)
		}
	}
	return b
}

func (b *Block) add(n *Node) {
	b.Nodes = append(b.Nodes, n)
	for _, input := range n.Inputs {
		input.Readers = append(input.Readers, n)
	}
	var only **Node
	switch n.Op.(type) {
	case Input:
		only = &b.Input
	case Attention:
		only = &b.Attention
	case Route:
		only = &b.Route
	case Conv, Scan, Pool, CompressedAttention:
		b.Recurrent = append(b.Recurrent, n)
		return
	default:
		return
	}
	if *only != nil {
		panic(fmt.Sprintf("graph: a block has a second %s", n))
	}
	*only = n
}

// Signature is the same for two blocks that differ only in the names of their tensors.
func (b *Block) Signature() string {
	var text strings.Builder
	for _, n := range b.Nodes {
		line := fmt.Sprintf("%d %d %T%v", n.ID, n.Width, n.Op, n.Op)
		for _, name := range n.Op.tensors() {
			if name != "" {
				line = strings.Replace(line, name, "tensor", 1)
			}
		}
		text.WriteString(line)
		for _, input := range n.Inputs {
			fmt.Fprintf(&text, " %d", input.ID)
		}
		text.WriteString("\n")
	}
	return text.String()
}

// Insert returns a copy of the block in which an operation of one input follows a node, and takes its place
// for all readers. The copy's other nodes have the IDs of the originals, so weights fit both.
func (b *Block) Insert(after *Node, op Op) *Block {
	changed := &Block{}
	copies := make(map[*Node]*Node, len(b.Nodes))
	for _, n := range b.Nodes {
		own := &Node{ID: n.ID, Op: n.Op, Width: n.Width, Routed: n.Routed}
		for _, input := range n.Inputs {
			own.Inputs = append(own.Inputs, copies[input])
		}
		changed.add(own)
		if n == after {
			own = &Node{ID: len(b.Nodes), Op: op, Inputs: []*Node{own}, Width: n.Width, Routed: n.Routed}
			changed.add(own)
		}
		copies[n] = own
	}
	changed.Output = copies[b.Output]
	return changed
}
