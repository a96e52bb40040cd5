package matmul

import (
	"cmp"

	"github.com/zenlm/zq/gguf"
)

// Remote is a matrix that lies on another device.
type Remote interface {
	// Multiply sets out, [tokens][Rows], from x. sameInput says that x is as in the last call on that device.
	Multiply(x, out []float32, sameInput bool)
}

// Packed returns the type and the panels of a matrix from Pack.
func (m *Matrix) Packed() (gguf.Type, []byte) { return m.format.typ, m.data }

// MoveTo drops the panels. From now on r computes the matrix's products.
func (m *Matrix) MoveTo(r Remote) { m.remote, m.data = r, nil }

// Remote returns what MoveTo was given, or nil.
func (m *Matrix) Remote() Remote { return m.remote }

type remoteBuffers struct{ x, result, factor []float32 }

// multiplyRemotely computes products of one input on their device, and the steps round them here.
func (m *Multiplier) multiplyRemotely(in Batch, n Normalizer, products ...Product) {
	b, columns := &m.remote, products[0].Matrix.Columns
	x := in.X
	if n != nil || in.Picks != nil || in.XStride != columns {
		b.x = grow(b.x, in.Tokens*columns)
		x = b.x
		m.pool.Run(in.Tokens, func(_, token int) {
			if own := x[token*columns:][:columns]; n != nil {
				n.Normalize(own, in.row(token, columns))
			} else {
				copy(own, in.row(token, columns))
			}
		})
	}
	x = x[:in.Tokens*columns]
	for i, p := range products {
		rows := p.Matrix.Rows
		p.Stride = cmp.Or(p.Stride, rows)
		if p.Stride == rows && !p.Add && !p.scales() && p.Bias == nil && p.Activation == nil && p.Factor == nil {
			p.Matrix.remote.Multiply(x, p.Out[:in.Tokens*rows], i > 0)
			continue
		}
		b.result, b.factor = grow(b.result, in.Tokens*rows), grow(b.factor, in.Tokens*rows)
		p.Matrix.remote.Multiply(x, b.result, i > 0)
		if p.Factor != nil {
			p.Factor.remote.Multiply(x, b.factor, true)
		}
		m.pool.Run(in.Tokens, func(_, token int) {
			p.finish(b.result[token*rows:][:rows], b.factor, token*rows, token, 0)
		})
	}
}
