package engine

import (
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// buffers are reused from block to block, so that a token allocates nothing. The float
// ones are [tokens][width].
type buffers struct {
	normed, queries, keys, values, attended, gated, output, low []float32

	latent         latentBuffers
	routing        routing
	normalizing    normalizing
	remembering    remembering
	batches        []matrix.Batch
	bases, changes []matrix.Batch
	runs           []run
	terms          []term
	shown          []Input
	spans          []matrix.Span
	raw            []byte
}

// pass is tokens of some sequences on their way through a block.
type pass struct {
	hidden  []float32 // the residual stream, [tokens][Width]
	spans   []span
	layer   int // the block's place in the spans' caches
	observe Observer
}

type span struct {
	matrix.Span
	// unwanted leading tokens only leave their keys and values: nothing reads their
	// outputs from the last block.
	unwanted int
	weights  *layer // those of its own variant, or nil
	long     bool   // the sequence is past the short context of a LongRoPE
}

// alone returns the spans of a pass over some tokens of one sequence of the given length.
func (m *Model) alone(cache *matrix.Cache, position, tokens, length int) []span {
	return []span{{Span: matrix.Span{Cache: cache, Position: position, Tokens: tokens}, long: m.IsLong(length)}}
}

// gather moves the wanted tokens' rows of x to its end, and returns them.
func (p pass) gather(x []float32, width int) []float32 {
	from, to := len(x), len(x)
	for _, s := range slices.Backward(p.spans) {
		wanted := (s.Tokens - s.unwanted) * width
		if from != to {
			copy(x[to-wanted:], x[from-wanted:from])
		}
		from, to = from-s.Tokens*width, to-wanted
	}
	return x[to:]
}

// forward adds one block's attention and feed-forward outputs to the wanted tokens'
// states, and returns those, which it has gathered.
func (m *Model) forward(w *layer, p pass) []float32 {
	if p.varies(w) {
		return m.forwardVariants(w, p)
	}
	attended := m.attentionOutputs(w, p)
	hidden := p.gather(p.hidden, m.Spec.Width)
	if len(hidden) > 0 {
		m.endAttention(w, attended, hidden, p.observe)
		m.feedForward(w, hidden, p.observe)
	}
	return hidden
}

// attentionOutputs returns what the output matrix multiplies, for the wanted tokens.
func (m *Model) attentionOutputs(w *layer, p pass) []float32 {
	m.show(p.observe, w, AttentionIn, p.hidden)
	m.projectHeads(w, p.hidden, p.observe)
	m.remember(w, p)
	attended := m.attend(w, p)
	if w.latent == nil {
		return attended
	}
	m.show(p.observe, w, ValueUp, attended)
	return m.raiseValues(w.latent, attended)
}

// projectHeads fills the buffers of queries, keys and values.
func (m *Model) projectHeads(w *layer, hidden []float32, observe Observer) {
	if w.latent != nil {
		m.projectLatent(w, hidden, observe)
		return
	}
	b, tokens := &m.buffers, len(hidden)/m.Spec.Width
	m.multiplier.MultiplyNormalized(hidden, w.attentionNorm.normalizer(),
		w.query.into(&b.queries, tokens), w.key.into(&b.keys, tokens), w.value.into(&b.values, tokens))
}

func (m *Model) endAttention(w *layer, attended, hidden []float32, observe Observer) {
	m.show(observe, w, AttentionOut, attended)
	out := m.outputFor(w.attentionEnd, hidden)
	m.addProjection(w.output, attended, out)
	m.end(w.attentionEnd, out, hidden)
}

// feedForward takes hidden through the second half of a block.
func (m *Model) feedForward(w *layer, hidden []float32, observe Observer) {
	out := m.outputFor(w.feedForwardEnd, hidden)
	m.addNetworks(w, hidden, out, observe)
	m.end(w.feedForwardEnd, out, hidden)
}

// addNetworks adds the outputs of the dense network and of the experts to out, which may be hidden.
func (m *Model) addNetworks(w *layer, hidden, out []float32, observe Observer) {
	if w.experts != nil {
		m.runExperts(w, hidden, observe)
	}
	if w.down != nil {
		m.show(observe, w, FeedForwardIn, hidden)
		activations := m.activations(w, hidden)
		m.show(observe, w, FeedForwardOut, activations)
		m.addProjection(w.down, activations, out)
	}
	if w.experts != nil {
		m.addExperts(out)
	}
}

// outputFor returns what half a block should add its output to.
func (m *Model) outputFor(e ending, hidden []float32) []float32 {
	if !e.apart() {
		return hidden
	}
	m.buffers.output = matrix.Grow(m.buffers.output, len(hidden))
	clear(m.buffers.output)
	return m.buffers.output
}

func (m *Model) end(e ending, out, hidden []float32) {
	if e.apart() {
		m.normalize(out, e.output)
		e.remove.removeFrom(out)
		simd.Add(hidden, out)
	}
	m.normalize(hidden, e.stream)
	e.add.addTo(hidden)
}

var nonlinearities = [...]func([]float32){model.SiLU: simd.SiLU, model.GELU: simd.GELU, model.ExactGELU: simd.ExactGELU}

// activations returns what the down matrix multiplies.
func (m *Model) activations(w *layer, hidden []float32) []float32 {
	var p matrix.Product
	if tokens := len(hidden) / m.Spec.Width; w.gate != nil {
		p = w.gate.into(&m.buffers.gated, tokens)
		p.Factor, p.FactorBias = w.up.matrix, w.up.bias
	} else {
		p = w.up.into(&m.buffers.gated, tokens)
	}
	p.Activation = nonlinearities[m.Spec.Activation]
	m.multiplier.MultiplyNormalized(hidden, w.feedForwardNorm.normalizer(), p)
	return p.Out
}

func (m *Model) addProjection(l *linear, x, out []float32) {
	m.multiplier.Multiply(x, matrix.Product{Matrix: l.matrix, Bias: l.bias, Out: out, Add: true})
}

// into returns the map's product for some tokens, in a buffer that it may replace.
func (l *linear) into(buffer *[]float32, tokens int) matrix.Product {
	*buffer = matrix.Grow(*buffer, tokens*l.matrix.Rows)
	return matrix.Product{Matrix: l.matrix, Bias: l.bias, Out: *buffer}
}

// eachRow calls body with each row of x and the row's offset.
func (m *Model) eachRow(x []float32, width int, body func(row []float32, offset int)) {
	m.pool.Ranges(len(x)/width, rowsPerTask, func(_, first, end int) {
		for offset := first * width; offset < end*width; offset += width {
			body(x[offset:][:width], offset)
		}
	})
}
