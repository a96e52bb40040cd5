package engine

import (
	"math"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// gradientBuffers are reused from block to block. All are [tokens][width].
type gradientBuffers struct {
	// What the forward pass does not keep: the stream between the block's two
	// halves, queries and keys before their norms, and the up matrix's output.
	middle, rawQueries, rawKeys, raised []float32

	// Gradients.
	input, activated, queries, keys, values, fused []float32
	headKeys, headValues                           []float32 // the share of each query head
}

// throughBlock takes g from a block's output to its input, which was hidden.
func (b *backward) throughBlock(w *layer, chunk int, hidden, g []float32) {
	f, d := &b.buffers, &b.gradients
	b.recompute(w, hidden)

	b.pull(chunk, &d.activated, projection{w.down, g})
	b.throughActivation(d.activated, w.gate != nil)
	if w.gate != nil {
		b.pull(chunk, &d.input, projection{w.gate, f.gated}, projection{w.up, d.activated})
	} else {
		b.pull(chunk, &d.input, projection{w.up, f.gated})
	}
	b.throughNorm(d.input, d.middle, w.feedForwardNorm)
	b.add(g, d.input)

	b.pull(chunk, &d.input, projection{w.output, g})
	b.throughAttention(w, d.input)
	b.pull(chunk, &d.input, projection{w.query, d.queries}, projection{w.key, d.keys}, projection{w.value, d.values})
	b.throughNorm(d.input, hidden, w.attentionNorm)
	b.add(g, d.input)
}

// recompute runs a block as far as its nonlinearity, whose argument it leaves in
// buffers.gated.
func (b *backward) recompute(w *layer, hidden []float32) {
	f, d, tokens := &b.buffers, &b.gradients, len(hidden)/b.Spec.Width
	b.projectHeads(w, hidden)
	if w.queryNorm.weight != nil {
		d.rawQueries = append(d.rawQueries[:0], f.queries...)
	}
	if w.keyNorm.weight != nil {
		d.rawKeys = append(d.rawKeys[:0], f.keys...)
	}
	p := pass{spans: alone(b.cache, 0, tokens)}
	b.remember(w, p)
	d.middle = append(d.middle[:0], hidden...)
	b.addProjection(w.output, b.attend(p), d.middle, nil)
	if w.gate != nil {
		b.multiplier.MultiplyNormalized(d.middle, &w.feedForwardNorm, w.gate.into(&f.gated, tokens), w.up.into(&d.raised, tokens))
	} else {
		b.multiplier.MultiplyNormalized(d.middle, &w.feedForwardNorm, w.up.into(&f.gated, tokens))
	}
}

// projection is a linear map, and its output or the gradient there.
type projection struct {
	*linear
	out []float32
}

func (b *backward) add(sum, x []float32) {
	b.eachRow(sum, b.Spec.Width, func(row []float32, offset int) { simd.Add(row, x[offset:]) })
}

// pull records the gradients at the outputs of matrices that share an input, and
// sets *input to the gradient there.
func (b *backward) pull(chunk int, input *[]float32, outputs ...projection) {
	b.record(chunk, outputs)
	b.multiplyTransposed(input, outputs)
}

func (b *backward) multiplyTransposed(sum *[]float32, outputs []projection) {
	for i, p := range outputs {
		*sum = matrix.Grow(*sum, len(p.out)/p.matrix.Rows*p.matrix.Columns)
		b.multiplier.Multiply(p.out, matrix.Product{Matrix: p.transposed, Out: *sum, Add: i > 0})
	}
}

func (b *backward) record(chunk int, outputs []projection) {
	squares, name := b.results[chunk].Outputs, outputs[0].name
	if len(outputs) == 1 || outputs[1].name != name {
		for _, p := range outputs {
			squares[p.name] = b.measure(chunk, p.name, p.out, p.matrix.Rows)
		}
		return
	}
	// These are the parts of one fused tensor.
	d, width, tokens := &b.gradients, 0, len(outputs[0].out)/outputs[0].matrix.Rows
	for _, p := range outputs {
		width += p.matrix.Rows
	}
	d.fused = matrix.Grow(d.fused, tokens*width)
	b.eachRow(d.fused, width, func(row []float32, offset int) {
		for _, p := range outputs {
			row = row[copy(row, p.out[offset/width*p.matrix.Rows:][:p.matrix.Rows]):]
		}
	})
	squares[name] = b.measure(chunk, name, d.fused, width)
}

// throughActivation takes g, the gradient at the down matrix's input, and replaces
// the nonlinearity's argument in buffers.gated with the gradient there. In a gated
// network it also replaces g with the gradient at the up matrix's output.
func (b *backward) throughActivation(g []float32, gated bool) {
	f, width := &b.buffers, b.Spec.FeedForward
	// Both nonlinearities are x × sigmoid(linear × x + cubic × x³).
	activation, linear, cubic := simd.SiLU, float32(1), float32(0)
	if b.Spec.Activation == model.GELU {
		activation, linear = simd.GELU, 2*math.Sqrt2/math.SqrtPi
		cubic = linear * 0.044715
	}
	b.pool.Run(len(g)/width, func(worker, token int) {
		x, y, g := f.gated[token*width:][:width], b.row(worker, width), g[token*width:][:width]
		copy(y, x)
		activation(y)
		toSlopes(x, y, linear, cubic)
		simd.Multiply(x, g)
		if gated {
			simd.Multiply(x, b.gradients.raised[token*width:])
			simd.Multiply(g, y)
		}
	})
}

// toSlopes replaces each x with the slope there of the nonlinearity, whose value is y.
func toSlopes(x, y []float32, linear, cubic float32) {
	y, cubic = y[:len(x)], 3*cubic
	for i, v := range x {
		square := v * v
		if square < 0x1p-60 {
			x[i] = 0.5
			continue
		}
		sigmoid := y[i] / v
		x[i] = sigmoid + y[i]*(1-sigmoid)*(linear+cubic*square)
	}
}

// throughNorm takes the rows of g from the output of a norm to its input x.
func (b *backward) throughNorm(g, x []float32, n norm) {
	const rowsPerTask = 16
	width := len(n.weight)
	b.pool.Ranges(len(g)/width, rowsPerTask, func(worker, first, end int) {
		centred, perWidth := b.row(worker, width), 1/float32(width)
		for offset := first * width; offset < end*width; offset += width {
			g, x := g[offset:][:width], x[offset:][:width]
			simd.Multiply(g, n.weight)
			if b.Spec.LayerNorm {
				simd.Affine(g, g, -simd.Sum(g)*perWidth, 1)
				simd.Affine(centred, x, -simd.Sum(x)*perWidth, 1)
				x = centred
			}
			// The output does not change with the length of x, so g loses its part along x.
			variance := simd.Dot(x, x)*perWidth + b.Spec.Epsilon
			simd.Affine(centred, x, 0, -simd.Dot(g, x)*perWidth/variance)
			simd.Add(g, centred)
			simd.Affine(g, g, 0, float32(1/math.Sqrt(float64(variance))))
		}
	})
}
