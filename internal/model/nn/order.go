package nn

import (
	"slices"

	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Order makes a tensor of runs of the stored rows, such as heads. The zero value takes all as they lie.
type Order struct {
	// Runs are the numbers of the stored runs to take, each of Size rows.
	Runs []int
	Size int
	// Across says that they are runs of columns, or of a vector's values. All of them are then taken.
	Across bool
}

// apply also takes the run -1, which is zeros.
func (o Order) apply(m lazytensor.Matrix) lazytensor.Matrix {
	if o.Runs == nil {
		return m
	}
	if o.Across {
		return o.applyAcross(m)
	}
	var pieces []lazytensor.Matrix
	for _, run := range o.Runs {
		if run >= 0 {
			pieces = append(pieces, m.Slice(run*o.Size, o.Size))
			continue
		}
		pieces = append(pieces, m.Slice(0, o.Size).Map(m.Type, func(_ int, values []float32) error {
			clear(values)
			return nil
		}))
	}
	return lazytensor.Stack(pieces)
}

// applyAcross keeps the integers of a quantized checkpoint, where a run is whole blocks.
func (o Order) applyAcross(m lazytensor.Matrix) lazytensor.Matrix {
	if o.Size%m.Type.BlockSize() != 0 {
		m = m.As(m.FloatType())
	}
	bytes := func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := m.Read(first, count, nil)
		if err != nil {
			return nil, err
		}
		return gather(lazytensor.Grow(scratch, len(data)), data, o.Runs, m.Type.RowBytes(o.Size)), nil
	}
	floats := func(first, count int, dst []float32, scratch *[]byte) error {
		dst = dst[:count*m.Columns]
		err := m.Floats(first, count, dst, scratch)
		gather(dst, slices.Clone(dst), o.Runs, o.Size)
		return err
	}
	return lazytensor.New(m.Type, m.Rows, m.Columns, bytes, floats)
}

// gather puts the runs of each row in order.
func gather[T any](dst, src []T, runs []int, size int) []T {
	for row := 0; row < len(src); row += len(runs) * size {
		for i, run := range runs {
			copy(dst[row+i*size:][:size], src[row+run*size:])
		}
	}
	return dst
}

// inverse returns the order that undoes o, for a stored tensor of some shape.
func (o Order) inverse(shape []int) Order {
	if o.Runs == nil {
		return o
	}
	count := len(o.Runs)
	if !o.Across {
		count = shape[0] / o.Size
	}
	back := Order{Runs: slices.Repeat([]int{-1}, count), Size: o.Size, Across: o.Across}
	for i, run := range o.Runs {
		back.Runs[run] = i
	}
	return back
}

// Alternation takes one of two tensors whose rows take turns.
type Alternation int

// The first row is even.
const (
	AllRows Alternation = iota
	EvenRows
	OddRows
)

// apply keeps the rows' bytes, so that quantized ones are not rounded again.
func (a Alternation) apply(m lazytensor.Matrix) lazytensor.Matrix {
	offset := int(a - EvenRows)
	bytes := func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := m.Read(2*first+offset, 2*count-1, nil)
		if err != nil {
			return nil, err
		}
		size := m.Type.RowBytes(m.Columns)
		return everyOther(lazytensor.Grow(scratch, count*size), data, size), nil
	}
	floats := func(first, count int, dst []float32, scratch *[]byte) error {
		values := make([]float32, (2*count-1)*m.Columns)
		err := m.Floats(2*first+offset, 2*count-1, values, scratch)
		everyOther(dst, values, m.Columns)
		return err
	}
	return lazytensor.New(m.Type, m.Rows/2, m.Columns, bytes, floats)
}

func everyOther[T any](dst, src []T, size int) []T {
	for at := 0; at < len(dst); at += size {
		copy(dst[at:][:size], src[2*at:])
	}
	return dst
}

// sideBySide joins the rows of some matrices of one shape.
func sideBySide(parts []lazytensor.Matrix) lazytensor.Matrix {
	columns := parts[0].Columns
	floats := func(first, count int, dst []float32, scratch *[]byte) error {
		for i := range count * len(parts) {
			if err := parts[i%len(parts)].Floats(first+i/len(parts), 1, dst[i*columns:], scratch); err != nil {
				return err
			}
		}
		return nil
	}
	return lazytensor.New(parts[0].FloatType(), parts[0].Rows, len(parts)*columns, nil, floats)
}
