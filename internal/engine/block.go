package engine

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/source"
)

// Stage is a set of matrices in a block that multiply the same input.
type Stage int

// The stages, in the order of the forward pass.
const (
	AttentionIn Stage = iota
	AttentionOut
	FeedForwardIn
	FeedForwardOut
	Stages // their number
)

// AddsToStream reports whether the stage's output is added to the residual stream.
func (s Stage) AddsToStream() bool { return s == AttentionOut || s == FeedForwardOut }

var stageTensors = [Stages][]string{
	{"attn_q", "attn_k", "attn_v", "attn_qkv"}, {"attn_output"}, {"ffn_gate", "ffn_up"}, {"ffn_down"},
}

// Tensors returns the names of the stage's matrices in one block of a model.
func (s Stage) Tensors(src *source.Model, layer int) []string {
	var names []string
	for _, role := range stageTensors[s] {
		names = append(names, fmt.Sprintf("blk.%d.%s.weight", layer, role))
	}
	return slices.DeleteFunc(names, func(name string) bool { return src.Tensor(name) == nil })
}

// Block runs one block a stage at a time, on whole chunks, for the methods that
// change its matrices in between. What its methods return lies in the model's
// buffers until the model next runs.
type Block struct {
	model   *Model
	index   int
	weights *layer
	cache   *matrix.Cache
}

// LoadBlock reads one block's weights as the source has them now.
func (m *Model) LoadBlock(index int) (*Block, error) {
	w, err := m.loadLayer(index)
	return &Block{m, index, w, m.newCache(m.CacheType, 1)}, err
}

// Reload reads one stage's matrices again, after the source has changed them.
func (b *Block) Reload(stage Stage) error {
	l := loader{model: b.model}
	l.stage(b.weights, b.index, stage)
	return l.err
}

// Input returns what a stage multiplies. hidden is the residual stream as the
// attention, or the feed-forward network, finds it.
func (b *Block) Input(stage Stage, hidden []float32) []float32 {
	switch m, w := b.model, b.weights; stage {
	case AttentionIn:
		return m.normed(hidden, &w.attentionNorm)
	case AttentionOut:
		return m.attentionOutputs(w, pass{hidden: hidden, spans: alone(b.cache, 0, len(hidden)/m.Spec.Width)})
	case FeedForwardIn:
		return m.normed(hidden, &w.feedForwardNorm)
	default:
		return m.activations(w, hidden, nil)
	}
}

// AddOutput adds to hidden the output, for the input x, of a stage that AddsToStream.
func (b *Block) AddOutput(stage Stage, x, hidden []float32) {
	l := b.weights.output
	if stage == FeedForwardOut {
		l = b.weights.down
	}
	b.model.addProjection(l, x, hidden, nil)
}

// Embed fills hidden, [tokens][Width], with the residual stream before the first block.
func (m *Model) Embed(tokens []int32, hidden []float32) error { return m.embed(tokens, 0, hidden) }

// HeadInput returns what the head multiplies, given the stream after the last block.
func (m *Model) HeadInput(hidden []float32) []float32 { return m.normed(hidden, &m.finalNorm) }

// Twin returns a model on the same threads that runs an overlay of m's source as it
// would a quantized file. It needs no Close.
func (m *Model) Twin(overlay *source.Model) *Model {
	twin := &Model{
		Source: overlay, Spec: m.Spec, pool: m.pool, multiplier: m.multiplier, attender: m.attender, CacheType: gguf.F16, Brief: m.Brief,
		positions: m.positions, rotary: m.rotary, finalNorm: m.finalNorm,
	}
	twin.rotary.cos, twin.rotary.sin = nil, nil
	twin.buffers.remembering.writers = m.buffers.remembering.writers
	return twin
}
