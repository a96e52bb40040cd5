package lazytensor

import (
	"slices"

	"github.com/zenlm/zq/gguf"
)

// Combine returns a matrix of a float type whose pieces are x's, after change has seen the same piece of y.
func Combine(t gguf.Type, x, y Matrix, change func(x, y []float32)) Matrix {
	return New(t, x.Rows, x.Columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		if err := x.Floats(first, count, dst, scratch); err != nil {
			return err
		}
		other := make([]float32, len(dst))
		if err := y.Floats(first, count, other, scratch); err != nil {
			return err
		}
		change(dst, other)
		return nil
	})
}

// Extend returns an F32 matrix of a total number of rows: those of base, and then those of added.
func Extend(base, added Matrix, total int) Matrix {
	return New(gguf.F32, total, base.Columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		own := min(max(base.Rows-first, 0), count)
		if err := base.Floats(min(first, base.Rows), own, dst, scratch); err != nil {
			return err
		}
		return added.Floats(max(first-base.Rows, 0), count-own, dst[own*base.Columns:], scratch)
	})
}

// EachRow shows visit every row in order, in a buffer that it uses again.
func (m Matrix) EachRow(visit func(values []float32)) error {
	const piece = 256
	var scratch []byte
	values := make([]float32, piece*m.Columns)
	for first := 0; first < m.Rows; first += piece {
		count := min(piece, m.Rows-first)
		if err := m.Floats(first, count, values, &scratch); err != nil {
			return err
		}
		for row := range slices.Chunk(values[:count*m.Columns], m.Columns) {
			visit(row)
		}
	}
	return nil
}

// Deinterleaved is the inverse of Interleaved, in F32.
func (m Matrix) Deinterleaved(run int) Matrix {
	return New(gguf.F32, m.Rows, m.Columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		start := first / run * run
		length := (first+count+run-1)/run*run - start
		values := make([]float32, length*m.Columns)
		if err := m.Floats(start, length, values, scratch); err != nil {
			return err
		}
		for i := range count {
			within := (first + i) % run
			from := first + i - start - within + within%(run/2)*2 + within/(run/2)
			copy(dst[i*m.Columns:][:m.Columns], values[from*m.Columns:])
		}
		return nil
	})
}
