package engine

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// buffers are reused from block to block. The float ones are [tokens][width].
type buffers struct {
	normed, queries, keys, values, attended, gated, raised, update []float32

	attention []matrix.Attention // for each thread
	products  []matrix.Product
	raw       []byte
}

// Observer sees x, [tokens][columns], just before the named matrices multiply it.
type Observer func(names []string, x []float32)

// pass is some consecutive tokens of one sequence on their way through a block.
type pass struct {
	hidden   []float32 // the residual stream, [tokens][Width]
	position int       // of the first token
	// unwanted leading tokens only leave their keys and values: nothing reads their
	// outputs from the last block.
	unwanted int
	cache    []*matrix.Cache // for each KV head
	observe  Observer
}

// forward adds one block's attention and feed-forward outputs to p.hidden.
func (m *Model) forward(w *layer, p pass) {
	hidden := p.hidden[p.unwanted*m.Spec.Width:]
	attended := m.attentionOutputs(w, p)
	if len(hidden) == 0 {
		return
	}
	m.addProjection(w.output, attended, hidden, p.observe)
	m.addProjection(w.down, m.activations(w, hidden, p.observe), hidden, p.observe)
}

// attentionOutputs returns what the output matrix multiplies, for the wanted tokens.
func (m *Model) attentionOutputs(w *layer, p pass) []float32 {
	b, tokens := &m.buffers, len(p.hidden)/m.Spec.Width
	m.multiply(m.normed(p.hidden, w.attentionNorm), p.observe,
		w.query.into(&b.queries, tokens), w.key.into(&b.keys, tokens), w.value.into(&b.values, tokens))
	m.remember(w, p, tokens)
	return m.attend(p, tokens-p.unwanted)
}

// activations returns what the down matrix multiplies.
func (m *Model) activations(w *layer, hidden []float32, observe Observer) []float32 {
	b, tokens := &m.buffers, len(hidden)/m.Spec.Width
	x := m.normed(hidden, w.feedForwardNorm)
	if w.gate != nil {
		m.multiply(x, observe, w.gate.into(&b.gated, tokens), w.up.into(&b.raised, tokens))
		m.activate(b.gated, b.raised)
	} else {
		m.multiply(x, observe, w.up.into(&b.gated, tokens))
		m.activate(b.gated, nil)
	}
	return b.gated
}

func (m *Model) addProjection(l *linear, x, hidden []float32, observe Observer) {
	m.multiply(x, observe, l.into(&m.buffers.update, len(hidden)/m.Spec.Width))
	m.add(hidden, m.buffers.update)
}

func (m *Model) multiply(x []float32, observe Observer, projections ...projection) {
	if observe != nil {
		var names []string
		for _, to := range projections {
			names = append(names, to.name)
		}
		observe(slices.Compact(names), x)
	}
	m.project(x, projections...)
}

func (l *linear) into(buffer *[]float32, tokens int) projection {
	*buffer = matrix.Grow(*buffer, tokens*l.matrix.Rows)
	return projection{l, *buffer}
}

// projection is a linear map and the buffer for its result.
type projection struct {
	*linear
	out []float32
}

func (m *Model) project(x []float32, projections ...projection) {
	products := m.buffers.products[:0]
	for _, p := range projections {
		products = append(products, matrix.Product{Matrix: p.matrix, Out: p.out})
	}
	m.multiplier.Multiply(x, products...)
	clear(products) // so that a swept layer can be freed
	m.buffers.products = products
	for _, p := range projections {
		if p.bias != nil {
			m.eachRow(p.out, len(p.bias), func(row []float32, _ int) { simd.Add(row, p.bias) })
		}
	}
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

func (m *Model) add(hidden, update []float32) {
	m.eachRow(hidden, m.Spec.Width, func(row []float32, offset int) { simd.Add(row, update[offset:]) })
}

// activate applies the nonlinearity to x, and multiplies by factors if there are any.
func (m *Model) activate(x, factors []float32) {
	activation := simd.SiLU
	if m.Spec.Activation == model.GELU {
		activation = simd.GELU
	}
	m.eachRow(x, m.Spec.FeedForward, func(row []float32, offset int) {
		activation(row)
		if factors != nil {
			simd.Multiply(row, factors[offset:])
		}
	})
}

// normed returns the normalized rows of hidden, in a buffer that the next call reuses.
func (m *Model) normed(hidden []float32, n norm) []float32 {
	m.buffers.normed = matrix.Grow(m.buffers.normed, len(hidden))
	m.eachRow(m.buffers.normed, m.Spec.Width, func(row []float32, offset int) {
		m.normalize(row, hidden[offset:][:len(row)], n)
	})
	return m.buffers.normed
}

func (m *Model) normalize(dst, x []float32, n norm) {
	width := float32(len(x))
	if m.Spec.LayerNorm {
		simd.Affine(dst, x, -simd.Sum(x)/width, 1)
		x = dst
	}
	squares := simd.Dot(x, x)
	// squares - squares is NaN after an overflow, which would otherwise scale x to a sound-looking zero.
	simd.Affine(dst, x, squares-squares, float32(1/math.Sqrt(float64(squares/width+m.Spec.Epsilon))))
	simd.Multiply(dst, n.weight)
	if n.bias != nil {
		simd.Add(dst, n.bias)
	}
}
