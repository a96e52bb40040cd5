package engine

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/source"
)

// Stage is a set of matrices in a block that multiply the same input.
type Stage int

// The stages, in an order in which each depends only on those before it.
const (
	AttentionIn Stage = iota
	QueryUp           // this and the next two are those of latent attention
	KeyUp
	ValueUp
	AttentionOut
	FeedForwardIn
	ExpertsIn
	ExpertsOut
	FeedForwardOut
	stages
)

var stageTensors = [stages][]string{
	AttentionIn:    {"attn_q", "attn_k", "attn_v", "attn_qkv", "attn_q_a", "attn_kv_a_mqa"},
	QueryUp:        {"attn_q_b"},
	KeyUp:          {"attn_k_b"},
	ValueUp:        {"attn_v_b"},
	AttentionOut:   {"attn_output"},
	FeedForwardIn:  {"ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"},
	ExpertsIn:      {"ffn_gate_exps", "ffn_up_exps"},
	ExpertsOut:     {"ffn_down_exps"},
	FeedForwardOut: {"ffn_down", "ffn_down_shexp"},
}

// Tensors returns the names of the stage's matrices in one block of a model.
func (s Stage) Tensors(src *source.Model, layer int) []string {
	var names []string
	for _, role := range stageTensors[s] {
		names = append(names, fmt.Sprintf("blk.%d.%s.weight", layer, role))
	}
	return slices.DeleteFunc(names, func(name string) bool { return src.Tensor(name) == nil })
}

// Grouped reports whether the stage's tensors have a matrix for each expert or head,
// with an input of its own.
func (s Stage) Grouped() bool { return s == KeyUp || s == ValueUp || s == ExpertsIn || s == ExpertsOut }

// Stages returns those that one block has.
func (m *Model) Stages(layer int) (present []Stage) {
	for stage := range stages {
		if len(stage.Tensors(m.Source, layer)) > 0 {
			present = append(present, stage)
		}
	}
	return present
}

// Input is what some matrices are about to multiply.
type Input struct {
	X []float32 // [rows][columns]
	// Group is the expert or the head. An expert has a row for each of some Tokens,
	// and its output counts for them by Weights.
	Group   int
	Tokens  []int32
	Weights []float32
}

// Observer sees the inputs of the named tensors: one, or one for each group.
type Observer func(names []string, inputs []Input)

// show gives an observer, which may be nil, a stage's inputs. x is what the pass holds of them.
func (m *Model) show(observe Observer, w *layer, stage Stage, x []float32) {
	if observe != nil {
		observe(stage.Tensors(m.Source, w.index), m.inputs(w, stage, x))
	}
}

// inputs does to x what a stage's products do on the way in: norms, and the taking apart of groups.
func (m *Model) inputs(w *layer, stage Stage, x []float32) []Input {
	b := &m.buffers
	b.shown = b.shown[:0]
	switch stage {
	case AttentionIn:
		x = m.normed(x, w.attentionNorm)
	case QueryUp:
		x = m.normed(x, w.latent.queryNorm)
	case FeedForwardIn:
		x = m.normed(x, w.feedForwardNorm)
	case KeyUp:
		return m.headInputs(x, m.Spec.Latent.KeyWidth, w.latent.keys[0].matrix.Columns)
	case ValueUp:
		return m.headInputs(x, m.Spec.Latent.Rank, m.Spec.Latent.Rank)
	case ExpertsIn:
		return m.expertInputs(b.routing.gather(m.normed(x, w.feedForwardNorm), m.Spec.Width), m.Spec.Width)
	case ExpertsOut:
		return m.expertInputs(x, m.Spec.Experts.FeedForward)
	}
	b.shown = append(b.shown, Input{X: x})
	return b.shown
}

// headInputs takes the first columns of each head from x, which is [tokens][Heads][width].
func (m *Model) headInputs(x []float32, width, columns int) []Input {
	b, heads := &m.buffers, m.Spec.Heads
	tokens := len(x) / (heads * width)
	b.normed = matrix.Grow(b.normed, heads*tokens*columns)
	for head := range heads {
		own := b.normed[head*tokens*columns:][:tokens*columns]
		for token := range tokens {
			copy(own[token*columns:][:columns], x[(token*heads+head)*width:])
		}
		b.shown = append(b.shown, Input{X: own, Group: head})
	}
	return b.shown
}

// expertInputs cuts up x, which has a row for each pair.
func (m *Model) expertInputs(x []float32, columns int) []Input {
	b, r := &m.buffers, &m.buffers.routing
	for expert := range m.Spec.Experts.Count {
		first, end := r.starts[expert], r.starts[expert+1]
		b.shown = append(b.shown, Input{x[first*columns : end*columns], expert, r.tokens[first:end], r.pairWeights[first:end]})
	}
	return b.shown
}
