// Package weights reads the tensors that a block's graph names, in the form that the kernels take.
package weights

import (
	"math"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// Block is the weights of one block.
type Block struct {
	Graph *graph.Block
	// Nodes has those of each node, by its ID.
	Nodes []Node
	// HasDeltas says that some matrix has a Delta.
	HasDeltas bool
}

// Node is the weights of one operation. Each kind has one of the fields, or none.
type Node struct {
	// Matrices has one for each expert or head of a stack, and else one.
	Matrices   []Linear
	Norm       *Norm
	GroupNorms []Norm
	Recurrence *Recurrence
	// Bias is that of a Route. Scales are a Route's too, or the one of a Gain. Sinks are an Attention's.
	Bias, Scales, Sinks []float32
	// Rope is for short sequences, and LongRope for those past a LongRoPE's short context.
	Rope, LongRope *RopeTable
	// Vectors are the values of the tensors that an operation's method of that name lists.
	Vectors [][]float32
	// Table is an Embed's, and is read a row at a time.
	Table *source.Tensor
}

// Of returns the weights of a node.
func (b *Block) Of(n *graph.Node) *Node { return &b.Nodes[n.ID] }

// Has reports whether the block's own graph has a node, which may have been inserted into another.
func (b *Block) Has(n *graph.Node) bool { return n.ID < len(b.Nodes) }

// Linear returns the matrix of a node that has only one.
func (b *Block) Linear(n *graph.Node) *Linear { return &b.Nodes[n.ID].Matrices[0] }

// RopeFor returns the table for a long or a short sequence.
func (n *Node) RopeFor(long bool) *RopeTable {
	if long {
		return n.LongRope
	}
	return n.Rope
}

// Linear is a packed matrix, and its bias.
type Linear struct {
	Matrix *matmul.Matrix
	Bias   []float32
	Delta
	// Transposed is loaded for the backward pass alone.
	Transposed *matmul.Matrix
}

// Delta is what a fine-tune adds to its base's matrix: see source.Parts.
type Delta struct {
	Added, Codes, Down, Up *matmul.Matrix
}

// Rows returns the number of outputs, with those that a fine-tune adds to a head.
func (l *Linear) Rows() int {
	if l.Added != nil {
		return l.Matrix.Rows + l.Added.Rows
	}
	return l.Matrix.Rows
}

// Recurrence is the weights of a graph.Conv, which has Taps and perhaps a Bias, or of a graph.Scan.
type Recurrence struct {
	Taps              []float32 // [taps][channels]
	Bias, Decay, Skip []float32
}

// Norm is the weights of a graph.Norm.
type Norm struct {
	Weight, Bias []float32
	Epsilon      float32
	Centered     bool
}

// Normalize sets dst, which may be x, to the norm of one vector.
func (n *Norm) Normalize(dst, x []float32) {
	width := float32(len(x))
	if n.Centered {
		simd.Affine(dst, x, -simd.Sum(x)/width, 1)
		x = dst
	}
	squares := simd.Dot(x, x)
	// squares - squares is NaN after an overflow, which would otherwise scale x to a sound-looking zero.
	simd.Affine(dst, x, squares-squares, float32(1/math.Sqrt(float64(squares/width+n.Epsilon))))
	simd.Multiply(dst, n.Weight)
	if n.Bias != nil {
		simd.Add(dst, n.Bias)
	}
}
