package nn

import (
	"cmp"
	"fmt"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Tensor is a tensor's place in a model, and how a checkpoint stores it.
type Tensor struct {
	Name string
	// Shape is in ggml's order.
	Shape []int
	// Forms are the ways in which checkpoints store it, the usual one first.
	Forms []Form
	// Interleave, if not 0, is the number of rows in a head whose two halves
	// must be interleaved: rows i and Interleave/2+i become 2i and 2i+1.
	Interleave int
	// Float32 says that llama.cpp needs the tensor in F32.
	Float32 bool
	// Shift is added to each stored value, and the sum is multiplied by Scale unless that is 0.
	Shift, Scale float32
	// NegativeExp says that each stored value x stands for -exp(x).
	NegativeExp bool
	// Values, if not nil, are computed from the config and have no Forms.
	Values []float32
	// A model may lack an Optional tensor. It may have a Spare one although the graph does not read it.
	Optional, Spare bool
	// LeftOut says that conversion drops a Spare tensor.
	LeftOut bool
	// NoAdapters says that no adapter may change the tensor, since it is not known how one would lie.
	NoAdapters bool
}

// Form is one way in which a checkpoint stores a tensor.
type Form struct {
	// Name is that of the stored tensor. With a Count, there are that many to stack, and
	// it has a %d for their numbers.
	Name  string
	Count int
	// Beside, with a Count of 2, is the whole name of the second. Its columns then follow those of the first.
	Beside string
	// Shape is in PyTorch's order.
	Shape []int
	// With a Period, of every so many stored rows only Take count, from the one at First.
	Period, First, Take int
	// Transposed says that the rows that are taken together, or else all, are columns.
	Transposed bool
	Order      Order
	// Alternation applies last, to the rows, or to the values of a bias.
	Alternation Alternation
}

// NameOf returns the name of one of the stored tensors.
func (f Form) NameOf(index int) string {
	switch {
	case f.Beside != "" && index > 0:
		return f.Beside
	case f.Beside != "" || f.Count == 0:
		return f.Name
	}
	return fmt.Sprintf(f.Name, index)
}

// Binding is a tensor, and the stored tensors that fill it.
type Binding struct {
	Tensor
	Form    Form
	Sources []string
}

// Arrange puts the rows of the sources, or of changes to them, into GGUF's order.
func (b Binding) Arrange(sources []lazytensor.Matrix) lazytensor.Matrix {
	f := b.Form
	if f.Beside != "" {
		return sideBySide(sources)
	}
	var pieces []lazytensor.Matrix
	for _, source := range sources {
		for start := 0; start < source.Rows; start += cmp.Or(f.Period, source.Rows) {
			piece := f.Order.apply(source)
			if f.Period > 0 {
				piece = source.Slice(start+f.First, f.Take)
			}
			if f.Transposed {
				piece = piece.Transposed()
			}
			pieces = append(pieces, piece)
		}
	}
	switch m := lazytensor.Stack(pieces); {
	case f.Alternation != AllRows && m.Columns != b.Shape[0]:
		return f.Alternation.apply(m.Transposed()).Transposed()
	case f.Alternation != AllRows:
		return f.Alternation.apply(m)
	case b.Interleave == 0:
		return m
	case len(b.Shape) > 1:
		return m.Interleaved(b.Interleave)
	default: // a bias has one value where its matrix has a row
		return m.Transposed().Interleaved(b.Interleave).Transposed()
	}
}

// Fill returns the tensor's values.
func (b Binding) Fill(sources []lazytensor.Matrix) lazytensor.Matrix {
	if b.Values != nil {
		return lazytensor.Of(b.Values, b.Shape[0])
	}
	m := b.Arrange(sources).Reshaped(b.Shape[0])
	if b.NegativeExp {
		m = m.Map(gguf.F32, func(_ int, values []float32) error {
			for i, v := range values {
				values[i] = float32(-math.Exp(float64(v)))
			}
			return nil
		})
	}
	if b.Shift != 0 || b.Scale != 0 {
		m = m.Map(gguf.F32, func(_ int, values []float32) error {
			for i, v := range values {
				values[i] = (v + b.Shift) * cmp.Or(b.Scale, 1)
			}
			return nil
		})
	}
	if b.Float32 {
		return m.As(gguf.F32)
	}
	return m
}
