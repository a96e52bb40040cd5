package source

import (
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Rotate rotates the rows of some of the model's tensors, and sets the keys that make a runtime rotate their
// inputs too. Those tensors become F32, and are still read lazily.
func (m *Model) Rotate(r *arch.Rotation) {
	for _, name := range r.Tensors {
		t := m.Tensor(name)
		t.rotate(r.For(t.Columns()))
	}
	r.Write(m.Meta, m.Tensor(arch.Output) == nil)
	for _, t := range m.Tensors {
		if name := arch.RotationGuard(t.Name); name != "" {
			if m.Tensor(name) == nil {
				m.insertAfter(t, newTensor(name, []int{1}, lazytensor.Of([]float32{1}, 1)))
			}
			break
		}
	}
}

func (t *Tensor) rotate(op graph.Hadamard) {
	t.Parts, t.Type, t.values = nil, gguf.F32, rotated(t.values, op)
}

func rotated(values lazytensor.Matrix, op graph.Hadamard) lazytensor.Matrix {
	return values.Map(gguf.F32, func(_ int, row []float32) error {
		op.Apply(row)
		return nil
	})
}

// inOriginalBasis calls merge while the model's tensors are not rotated, since adapters are made for those.
// A tensor that it leaves alone keeps its bytes.
func (m *Model) inOriginalBasis(merge func() error) error {
	r, err := arch.ReadRotation(m.Meta, m.Infos())
	if err != nil {
		return err
	}
	if r == nil {
		return merge()
	}
	matrices := m.countMatrices()
	stored, untouched := map[string]Tensor{}, &Parts{}
	for _, name := range r.Tensors {
		t := m.Tensor(name)
		back := r.For(t.Columns())
		back.Inverse = true
		stored[name] = *t
		t.rotate(back)
		t.Parts = untouched // whatever changes a tensor drops its parts
	}
	if err := merge(); err != nil {
		return err
	}
	if m.countMatrices() != matrices {
		return fmt.Errorf(`%s is rotated, and the adapter adds layers or a head: merge the adapter first, `+
			`with "zq quantize ORIGINAL --lora"`, m.Name)
	}
	for _, name := range r.Tensors {
		t := m.Tensor(name)
		op := r.For(t.Columns())
		if t.Parts == untouched {
			*t = stored[name]
			continue
		}
		t.rotate(op)
		if p := m.factors[name]; p != nil {
			p.A = rotated(p.A, op)
		}
	}
	return nil
}

func (m *Model) countMatrices() (count int) {
	for _, t := range m.Tensors {
		if len(t.Shape) > 1 {
			count++
		}
	}
	return count
}
