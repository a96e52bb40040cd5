package engine

import (
	"math"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// gradientBuffers are reused from block to block. All are [tokens][width].
type gradientBuffers struct {
	// What the forward pass does not keep: the stream between the block's two halves,
	// each half's result before its ending's norm, queries and keys before their norms,
	// and the up matrix's output.
	middle, attentionRaw, feedForwardRaw, rawQueries, rawKeys, raised []float32

	// Gradients.
	output, input, activated, queries, keys, values, fused []float32
	headKeys, headValues                                   []float32 // the share of each query head

	experts expertGradients
	latent  latentGradients
}

// throughBlock takes g from a block's output to its input, which was hidden.
func (b *backward) throughBlock(w *layer, chunk int, hidden, g []float32) {
	d := &b.gradients
	b.recompute(w, hidden)

	atOutput := b.throughEnding(w.feedForwardEnd, g, d.feedForwardRaw)
	if w.down != nil {
		b.throughNetwork(w, chunk, atOutput)
	} else {
		d.input = matrix.Grow(d.input, len(g))
		clear(d.input)
	}
	if w.experts != nil {
		b.throughExperts(w, chunk, atOutput)
	}
	b.throughNorm(d.input, d.middle, w.feedForwardNorm)
	b.add(g, d.input)

	b.pull(chunk, &d.input, applied{w.output, b.throughEnding(w.attentionEnd, g, d.attentionRaw)})
	if w.latent != nil {
		b.throughLatent(w, chunk)
	} else {
		b.throughAttention(w, d.input)
		b.pull(chunk, &d.input, applied{w.query, d.queries}, applied{w.key, d.keys}, applied{w.value, d.values})
	}
	b.throughNorm(d.input, hidden, w.attentionNorm)
	b.add(g, d.input)
}

// recompute runs a block's attention again, and as much of the rest as its ending needs.
func (b *backward) recompute(w *layer, hidden []float32) {
	f, d, tokens := &b.buffers, &b.gradients, len(hidden)/b.Spec.Width
	b.projectHeads(w, hidden, nil)
	if w.queryNorm != nil {
		d.rawQueries = append(d.rawQueries[:0], f.queries...)
	}
	if w.keyNorm != nil {
		d.rawKeys = append(d.rawKeys[:0], f.keys...)
	}
	p := pass{spans: b.alone(b.cache, 0, tokens, tokens)}
	b.remember(w, p)
	attended := b.attend(w, p)
	if w.latent != nil {
		attended = b.raiseValues(w.latent, attended)
	}
	d.middle = append(d.middle[:0], hidden...)
	out := b.outputFor(w.attentionEnd, d.middle)
	b.addProjection(w.output, attended, out)
	if w.attentionEnd != (ending{}) {
		d.attentionRaw = append(d.attentionRaw[:0], out...)
	}
	b.end(w.attentionEnd, out, d.middle)
	if w.feedForwardEnd != (ending{}) {
		d.feedForwardRaw = append(d.feedForwardRaw[:0], b.outputFor(w.feedForwardEnd, d.middle)...)
		b.addNetworks(w, d.middle, d.feedForwardRaw, nil)
	}
}

// throughEnding takes g to the stream before an ending, whose one norm saw raw, and
// returns the gradient at the output of that half of the block.
func (b *backward) throughEnding(e ending, g, raw []float32) []float32 {
	if b.throughNorm(g, raw, e.stream); e.output == nil {
		return g
	}
	d := &b.gradients
	d.output = append(d.output[:0], g...)
	b.throughNorm(d.output, raw, e.output)
	return d.output
}

// throughNetwork sets the gradient at the dense network's input, given that at its output.
func (b *backward) throughNetwork(w *layer, chunk int, g []float32) {
	f, d, n, tokens := &b.buffers, &b.gradients, w.feedForwardNorm.normalizer(), len(g)/b.Spec.Width
	b.pull(chunk, &d.activated, applied{w.down, g})
	if w.gate != nil {
		b.multiplier.MultiplyNormalized(d.middle, n, w.gate.into(&f.gated, tokens), w.up.into(&d.raised, tokens))
		b.throughActivation(d.activated, f.gated, d.raised, w.up.matrix.Rows)
		b.pull(chunk, &d.input, applied{w.gate, f.gated}, applied{w.up, d.activated})
	} else {
		b.multiplier.MultiplyNormalized(d.middle, n, w.up.into(&f.gated, tokens))
		b.throughActivation(d.activated, f.gated, nil, w.up.matrix.Rows)
		b.pull(chunk, &d.input, applied{w.up, f.gated})
	}
}

// applied is a linear map, and its output or the gradient there.
type applied struct {
	*linear
	out []float32
}

func (b *backward) add(sum, x []float32) {
	b.eachRow(sum, b.Spec.Width, func(row []float32, offset int) { simd.Add(row, x[offset:]) })
}

// pull records the gradients at the outputs of matrices that share an input, and
// sets *input to the gradient there.
func (b *backward) pull(chunk int, input *[]float32, outputs ...applied) {
	b.record(chunk, outputs)
	b.multiplyTransposed(input, outputs)
}

func (b *backward) multiplyTransposed(sum *[]float32, outputs []applied) {
	for i, p := range outputs {
		*sum = matrix.Grow(*sum, len(p.out)/p.matrix.Rows*p.matrix.Columns)
		b.multiplier.Multiply(p.out, matrix.Product{Matrix: p.transposed, Out: *sum, Add: i > 0})
	}
}

func (b *backward) record(chunk int, outputs []applied) {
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

// throughActivation takes g, the gradient at the down matrix's input, and replaces the
// nonlinearity's arguments with the gradient there. raised is the up matrix's output in a
// gated network, and then g becomes the gradient at that.
func (b *backward) throughActivation(g, arguments, raised []float32, width int) {
	// SiLU and the tanh form of GELU are x × sigmoid(linear × x + cubic × x³).
	activation, linear, cubic := nonlinearities[b.Spec.Activation], float32(1), float32(0)
	if b.Spec.Activation == model.GELU {
		linear = 2 * math.Sqrt2 / math.SqrtPi
		cubic = linear * 0.044715
	}
	b.pool.Run(len(g)/width, func(worker, token int) {
		x, y, g := arguments[token*width:][:width], b.row(worker, width), g[token*width:][:width]
		copy(y, x)
		activation(y)
		if b.Spec.Activation == model.ExactGELU {
			toExactSlopes(x)
		} else {
			toSlopes(x, y, linear, cubic)
		}
		simd.Multiply(x, g)
		if raised != nil {
			simd.Multiply(x, raised[token*width:])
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

func toExactSlopes(x []float32) {
	for i, v := range x {
		z := float64(v) / math.Sqrt2
		x[i] = float32(math.Erfc(-z)/2 + z*math.Exp(-z*z)/math.SqrtPi)
	}
}

// throughNorm takes the rows of g from the output of a norm to its input x.
func (b *backward) throughNorm(g, x []float32, n *norm) {
	if n != nil {
		b.throughNormAtStart(g, x, n, len(n.weight))
	}
}

// throughNormAtStart is throughNorm for rows of which the norm covers only the start.
func (b *backward) throughNormAtStart(g, x []float32, n *norm, stride int) {
	width := len(n.weight)
	b.pool.Ranges(len(g)/stride, rowsPerTask, func(worker, first, end int) {
		centred, perWidth := b.row(worker, width), 1/float32(width)
		for offset := first * stride; offset < end*stride; offset += stride {
			g, x := g[offset:][:width], x[offset:][:width]
			simd.Multiply(g, n.weight)
			if n.centred {
				simd.Affine(g, g, -simd.Sum(g)*perWidth, 1)
				simd.Affine(centred, x, -simd.Sum(x)*perWidth, 1)
				x = centred
			}
			// The output does not change with the length of x, so g loses its part along x.
			variance := simd.Dot(x, x)*perWidth + n.epsilon
			simd.Affine(centred, x, 0, -simd.Dot(g, x)*perWidth/variance)
			simd.Add(g, centred)
			simd.Affine(g, g, 0, float32(1/math.Sqrt(float64(variance))))
		}
	})
}
