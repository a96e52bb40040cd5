package source

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Overlay returns a second view of the model, whose tensors can be replaced without
// changing the first. It is valid while m is open, and needs no Close.
func (m *Model) Overlay() *Model {
	view := &Model{Name: m.Name, Meta: m.Meta, Paths: m.Paths, Version: m.Version, companion: m.companion}
	for _, t := range m.Tensors {
		view.add(new(*t))
	}
	return view
}

// Replace gives a tensor of an overlay other contents, in GGUF's layout.
func (t *Tensor) Replace(typ gguf.Type, data []byte) {
	*t = *storedTensor(gguf.TensorInfo{Name: t.Name, Type: typ, Shape: t.Shape}, data)
}

// Scale multiplies a tensor of an overlay by a factor for each row and for each
// column, either of which may be nil. The tensor becomes F32, and is still read lazily.
func (t *Tensor) Scale(rows, columns []float32) {
	t.Parts, t.Type = nil, gguf.F32
	t.values = t.values.Map(gguf.F32, func(row int, values []float32) error {
		if rows != nil {
			simd.Affine(values, values, 0, rows[row])
		}
		if columns != nil {
			simd.Multiply(values, columns)
		}
		return nil
	})
}
