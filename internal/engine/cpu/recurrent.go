package cpu

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

// recur is a Conv or a Scan, by its index among the block's Recurrent.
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
		s := recurrent.Span{
			Node: n, Weights: r.weightsOf(span).Of(n).Recurrence, Tokens: span.Tokens, First: span.Position == 0,
			Out: r.Value(n)[token*n.Width:],
		}
		for i, input := range n.Inputs {
			s.Inputs[i] = r.Value(input)[token*input.Width:]
		}
		memory := span.Memory
		if memory == nil {
			memory = &r.memory
			memory.State = matmul.Grow(memory.State, k.block.StateSize())
			memory.Next = memory.State
		}
		r.recurrent.Add(s, k.block, k.index, memory)
		token += span.Tokens
	}
	r.recurrent.Run(r.Pool)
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
