package source

import (
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/simd"
)

// Overlay returns a second view of the model, whose tensors can be replaced without
// changing the first. It is valid while m is open, and needs no Close.
func (m *Model) Overlay() *Model {
	view := &Model{Name: m.Name, Meta: m.Meta, Paths: m.Paths, Version: m.Version, close: func() error { return nil }}
	for _, t := range m.Tensors {
		view.add(new(*t))
	}
	return view
}

// Replace gives a tensor of an overlay other contents, in GGUF's layout.
func (t *Tensor) Replace(typ gguf.Type, data []byte) {
	*t = Tensor{TensorInfo: gguf.TensorInfo{Name: t.Name, Type: typ, Shape: t.Shape}, data: data, stored: typ}
}

// scaling has a factor for each row and for each column; either may be nil.
type scaling struct {
	rows, columns []float32
}

// Scale multiplies a tensor of an overlay by a factor for each row and for each
// column, either of which may be nil. The tensor becomes F32, and is still read lazily.
func (t *Tensor) Scale(rows, columns []float32) {
	t.Type, t.scalings = gguf.F32, append(slices.Clip(t.scalings), scaling{rows, columns})
}

func (s scaling) apply(values []float32, row, width int) {
	for part := range slices.Chunk(values, width) {
		if s.rows != nil {
			simd.Affine(part, part, 0, s.rows[row])
		}
		if s.columns != nil {
			simd.Multiply(part, s.columns)
		}
		row++
	}
}
