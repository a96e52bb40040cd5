package cpu

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

// recur takes the state of one of a block's Recurrent nodes, by its index, past the tokens.
type recur struct {
	block *graph.Block
	index int
}

func (k recur) String() string {
	n := k.block.Recurrent[k.index]
	return lower.Describe(n.String(), n.Inputs...)
}

func (k recur) run(r *Runner) {
	n, token := k.block.Recurrent[k.index], 0
	for _, span := range r.pass.Spans {
		w := r.weightsOf(span).Of(n)
		s := recurrent.Span{
			Node: n, Weights: w.Recurrence, Tokens: span.Tokens, Position: span.Position,
			Out: r.Value(n)[token*n.Width:],
		}
		if graph.Is[graph.Pool](n) {
			s.Bias = w.Vectors[0]
		}
		for i, input := range n.Remembered() {
			s.Inputs[i] = r.Value(input)[token*input.Width:]
		}
		r.recurrent.Add(s, k.block, k.index, r.memoryOf(span, k.block))
		token += span.Tokens
	}
	r.recurrent.Run(r.Pool)
}

func (r *Runner) memoryOf(span Span, block *graph.Block) *recurrent.Memory {
	if span.Memory != nil {
		return span.Memory
	}
	r.memory.State = matmul.Grow(r.memory.State, block.StateSize())
	r.memory.Next = r.memory.State
	return &r.memory
}

type gate struct{ node *graph.Node }

func (k gate) String() string { return lower.Describe("gate", k.node.Inputs...) }

func (k gate) row(r *Runner, x []float32, at place) {
	logits := r.rowOf(k.node.Inputs[1], at.index)
	factors := r.Scratch(at.thread, len(logits))
	simd.Sigmoid(factors, logits)
	Gate(x, factors)
}

// Gate multiplies x by a factor for each value, or by one for all.
func Gate(x, factors []float32) {
	if len(factors) == 1 {
		simd.Affine(x, x, 0, factors[0])
	} else {
		simd.Multiply(x, factors)
	}
}

type normalizeGroups struct{ node *graph.Node }

func (k normalizeGroups) String() string { return lower.Describe("normalize groups", k.node.Inputs...) }

func (k normalizeGroups) row(_ *Runner, x []float32, at place) {
	norms := at.weights.Of(k.node).GroupNorms
	for i := range norms {
		group := x[i*len(x)/len(norms):][:len(x)/len(norms)]
		norms[i].Normalize(group, group)
	}
}
