package nn

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// StoredTransposed reports whether transformers stores the whole matrix with a row for each input.
func (t Tensor) StoredTransposed() bool { return t.Forms[0].Transposed && t.Forms[0].Period == 0 }

// Unarrange is the inverse of Arrange, for a binding whose form is upright: it returns the sources as a
// checkpoint has them. Rows that belong to another tensor are zeros.
func (b Binding) Unarrange(m lazytensor.Matrix) []lazytensor.Matrix {
	switch {
	case b.Interleave == 0:
	case len(b.Shape) > 1:
		m = m.Deinterleaved(b.Interleave)
	default: // a bias has one value where its matrix has a row
		m = m.Transposed().Deinterleaved(b.Interleave).Transposed()
	}
	if b.Form.Period > 0 {
		return []lazytensor.Matrix{b.Form.spread(m)}
	}
	if shape := b.Form.Shape; !b.Form.Transposed {
		m = b.Form.Order.inverse(shape).apply(m.Reshaped(shape[len(shape)-1]))
	}
	sources := make([]lazytensor.Matrix, max(b.Form.Count, 1))
	each := m.Rows / len(sources)
	for i := range sources {
		sources[i] = m.Slice(i*each, each)
	}
	return sources
}

// spread puts each piece that the form takes back into its period.
func (f Form) spread(m lazytensor.Matrix) lazytensor.Matrix {
	columns, height := f.Shape[len(f.Shape)-1], f.Take
	if f.Transposed {
		height = columns
	}
	total := m.Rows / height * f.Period
	return lazytensor.New(gguf.F32, total, columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		clear(dst)
		for period := first / f.Period; period*f.Period < first+count; period++ {
			piece := m.Slice(period*height, height)
			if f.Transposed {
				piece = piece.Transposed()
			}
			start := period*f.Period + f.First
			from, to := max(first, start), min(first+count, start+f.Take)
			if from >= to {
				continue
			}
			if err := piece.Floats(from-start, to-from, dst[(from-first)*columns:], scratch); err != nil {
				return err
			}
		}
		return nil
	})
}
