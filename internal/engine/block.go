package engine

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/source"
)

// Block runs one block a stage at a time, on whole chunks, for the methods that
// change its matrices in between. What its methods return lies in the model's
// buffers until the model next runs. Their hidden is the residual stream as the
// stage's half of the block finds it: the attention, or the feed-forward network.
type Block struct {
	// Stages are those that it has.
	Stages []Stage

	model   *Model
	weights *layer
	cache   *matrix.Cache
}

// LoadBlock reads one block's weights as the source has them now.
func (m *Model) LoadBlock(index int) (*Block, error) {
	w, err := m.streaming(index, nil).layer(index)
	return &Block{m.Stages(index), m, w, m.newCache(m.CacheType, 1)}, err
}

// Reload reads one stage's matrices again, after the source has changed them.
func (b *Block) Reload(stage Stage) error {
	l := b.model.streaming(b.weights.index, nil)
	l.stage(b.weights, stage)
	return cmp.Or(b.model.Err(), l.err)
}

// Input returns what a stage that is not Grouped multiplies.
func (b *Block) Input(stage Stage, hidden []float32) []float32 {
	m, w, x := b.model, b.weights, hidden
	switch stage {
	case QueryUp:
		m.ownQueries(w, hidden, nil)
		x = m.buffers.latent.lowQueries
	case AttentionOut:
		x = m.attentionOutputs(w, b.pass(hidden))
	case FeedForwardOut:
		x = m.activations(w, hidden)
	}
	return m.inputs(w, stage, x)[0].X
}

func (b *Block) pass(hidden []float32) pass {
	tokens := len(hidden) / b.model.Spec.Width
	return pass{hidden: hidden, spans: b.model.alone(b.cache, 0, tokens, tokens)}
}

// Inputs returns what the groups from first to end of a Grouped stage multiply. With a
// guide, tokens go to the experts that its last call of Inputs sent them to.
func (b *Block) Inputs(stage Stage, hidden []float32, first, end int, guide *Block) []Input {
	m, w, x := b.model, b.weights, hidden
	switch stage {
	case KeyUp:
		x = m.ownQueries(w, hidden, nil)
	case ValueUp:
		m.attentionOutputs(w, b.pass(hidden))
		x = m.buffers.attended
	default:
		if guide == nil {
			m.route(w, hidden)
			guide = b
		}
		if m.buffers.routing.follow(&guide.model.buffers.routing, first, end); stage == ExpertsOut {
			m.activateExperts(w, hidden)
			x = m.buffers.routing.activations
		}
	}
	return m.inputs(w, stage, x)[first:end]
}

// Ends reports whether a stage is the last in its half of the block.
func (b *Block) Ends(stage Stage) bool {
	return stage == AttentionOut || stage == b.Stages[len(b.Stages)-1]
}

// AddsToStream reports whether that half does no more than add the stage's output to the stream.
func (b *Block) AddsToStream(stage Stage) bool {
	w := b.weights
	return stage == AttentionOut && w.attentionEnd == ending{} || stage == FeedForwardOut && w.feedForwardEnd == ending{} && w.experts == nil
}

// AddOutput adds to hidden the output, for the input x, of a stage that AddsToStream.
func (b *Block) AddOutput(stage Stage, x, hidden []float32) {
	l := b.weights.output
	if stage == FeedForwardOut {
		l = b.weights.down
	}
	b.model.addProjection(l, x, hidden)
}

// Complete takes hidden through the half that a stage Ends.
func (b *Block) Complete(stage Stage, hidden []float32) {
	if m, w := b.model, b.weights; stage == AttentionOut {
		m.endAttention(w, m.attentionOutputs(w, b.pass(hidden)), hidden, nil)
	} else {
		m.feedForward(w, hidden, nil)
	}
}

// AddReach adds to each expert's count the tokens that the last pass sent it.
func (b *Block) AddReach(counts []float32) {
	for _, expert := range b.model.buffers.routing.chosen {
		counts[expert]++
	}
}

// Embed fills hidden, [tokens][Width], with the residual stream before the first block.
func (m *Model) Embed(tokens []int32, hidden []float32) error { return m.embed(tokens, 0, hidden) }

// HeadInput returns what the head multiplies, given the stream after the last block.
func (m *Model) HeadInput(hidden []float32) []float32 { return m.normed(hidden, m.finalNorm) }

// Twin returns a model on the same threads that runs an overlay of m's source as it
// would a quantized file. It needs no Close.
func (m *Model) Twin(overlay *source.Model) *Model {
	twin := &Model{
		Source: overlay, Spec: m.Spec, pool: m.pool, multiplier: m.multiplier, attender: m.attender, CacheType: gguf.F16, Brief: m.Brief,
		placement: m.placement, embedding: m.embedding, rotaries: m.rotaries, finalNorm: m.finalNorm,
	}
	for i := range twin.rotaries {
		r := &twin.rotaries[i]
		r.cos, r.sin = slices.Clip(r.cos), slices.Clip(r.sin)
	}
	twin.buffers.remembering.writers = m.buffers.remembering.writers
	return twin
}
