package engine

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// buffers are reused from block to block, so that a token allocates nothing. The float
// ones are [tokens][width].
type buffers struct {
	normed, queries, keys, values, attended, gated []float32

	remembering remembering
	spans       []matrix.Span
	raw         []byte
}

// Observer sees x, [tokens][columns], just before the named matrices multiply it.
type Observer func(names []string, x []float32)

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
}

// alone returns the spans of a pass over one sequence.
func alone(cache *matrix.Cache, position, tokens int) []span {
	return []span{{Span: matrix.Span{Cache: cache, Position: position, Tokens: tokens}}}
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
	attended := m.attentionOutputs(w, p)
	hidden := p.gather(p.hidden, m.Spec.Width)
	if len(hidden) > 0 {
		m.addProjection(w.output, attended, hidden, p.observe)
		m.addProjection(w.down, m.activations(w, hidden, p.observe), hidden, p.observe)
	}
	return hidden
}

// attentionOutputs returns what the output matrix multiplies, for the wanted tokens.
func (m *Model) attentionOutputs(w *layer, p pass) []float32 {
	m.show(p.observe, p.hidden, &w.attentionNorm, w.query, w.key, w.value)
	m.projectHeads(w, p.hidden)
	m.remember(w, p)
	return m.attend(p)
}

// projectHeads fills the buffers of queries, keys and values.
func (m *Model) projectHeads(w *layer, hidden []float32) {
	b, tokens := &m.buffers, len(hidden)/m.Spec.Width
	m.multiplier.MultiplyNormalized(hidden, &w.attentionNorm,
		w.query.into(&b.queries, tokens), w.key.into(&b.keys, tokens), w.value.into(&b.values, tokens))
}

// activations returns what the down matrix multiplies.
func (m *Model) activations(w *layer, hidden []float32, observe Observer) []float32 {
	m.show(observe, hidden, &w.feedForwardNorm, w.gate, w.up)
	var p matrix.Product
	if tokens := len(hidden) / m.Spec.Width; w.gate != nil {
		p = w.gate.into(&m.buffers.gated, tokens)
		p.Factor, p.FactorBias = w.up.matrix, w.up.bias
	} else {
		p = w.up.into(&m.buffers.gated, tokens)
	}
	p.Activation = simd.SiLU
	if m.Spec.Activation == model.GELU {
		p.Activation = simd.GELU
	}
	m.multiplier.MultiplyNormalized(hidden, &w.feedForwardNorm, p)
	return p.Out
}

func (m *Model) addProjection(l *linear, x, hidden []float32, observe Observer) {
	m.show(observe, x, nil, l)
	m.multiplier.Multiply(x, matrix.Product{Matrix: l.matrix, Bias: l.bias, Out: hidden, Add: true})
}

// show gives an observer the input of some maps, which is x under the norm n. Any of these may be nil.
func (m *Model) show(observe Observer, x []float32, n *norm, maps ...*linear) {
	if observe == nil {
		return
	}
	var names []string
	for _, l := range maps {
		if l != nil {
			names = append(names, l.name)
		}
	}
	if n != nil {
		x = m.normed(x, n)
	}
	observe(slices.Compact(names), x)
}

// into returns the map's product for some tokens, in a buffer that it may replace.
func (l *linear) into(buffer *[]float32, tokens int) matrix.Product {
	*buffer = matrix.Grow(*buffer, tokens*l.matrix.Rows)
	return matrix.Product{Matrix: l.matrix, Bias: l.bias, Out: *buffer}
}

// eachRow calls body with each row of x and the row's offset.
func (m *Model) eachRow(x []float32, width int, body func(row []float32, offset int)) {
	const rowsPerTask = 16
	m.pool.Ranges(len(x)/width, rowsPerTask, func(_, first, end int) {
		for offset := first * width; offset < end*width; offset += width {
			body(x[offset:][:width], offset)
		}
	})
}

// normed returns the normalized rows of hidden, in a buffer that the next call reuses.
func (m *Model) normed(hidden []float32, n *norm) []float32 {
	m.buffers.normed = matrix.Grow(m.buffers.normed, len(hidden))
	m.eachRow(m.buffers.normed, m.Spec.Width, func(row []float32, offset int) {
		n.Normalize(row, hidden[offset:][:len(row)])
	})
	return m.buffers.normed
}

// Normalize sets dst, which may be x, to the norm of one vector.
func (n *norm) Normalize(dst, x []float32) {
	width := float32(len(x))
	if n.centred {
		simd.Affine(dst, x, -simd.Sum(x)/width, 1)
		x = dst
	}
	squares := simd.Dot(x, x)
	// squares - squares is NaN after an overflow, which would otherwise scale x to a sound-looking zero.
	simd.Affine(dst, x, squares-squares, float32(1/math.Sqrt(float64(squares/width+n.epsilon))))
	simd.Multiply(dst, n.weight)
	if n.bias != nil {
		simd.Add(dst, n.bias)
	}
}
