package layerwise

import (
	"cmp"
	"context"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/gptq"
)

// This file has the arithmetic on some rows of a matrix, which lie one after another in a slice.

// rowsPerTask is a multiple of the rows that an encoder takes together.
const rowsPerTask = 2 * simd.Width

// inParallel runs body on runs of rows, and returns the first error.
func (r *Run) inParallel(rows int, body func(first, end int) error) error {
	failures := make([]error, (rows+rowsPerTask-1)/rowsPerTask)
	r.original.Pool().Ranges(rows, rowsPerTask, func(_, first, end int) {
		failures[first/rowsPerTask] = body(first, end)
	})
	return cmp.Or(failures...)
}

// readRows returns the tensor's rows that are listed, counted from an offset.
func (r *Run) readRows(t *source.Tensor, offset int, rows []int) ([]float32, error) {
	values := make([]float32, len(rows)*t.Columns())
	return values, r.inParallel(len(rows), func(first, end int) error {
		var scratch []byte
		for i := first; i < end; i++ {
			if err := t.Floats(offset+rows[i], 1, values[i*t.Columns():], &scratch); err != nil {
				return err
			}
		}
		return nil
	})
}

func (r *Run) decode(typ gguf.Type, data []byte, columns int) ([]float32, error) {
	rowBytes := typ.RowBytes(columns)
	values := make([]float32, len(data)/rowBytes*columns)
	return values, r.inParallel(len(data)/rowBytes, func(first, end int) error {
		return quantblock.Decode(typ, data[first*rowBytes:end*rowBytes], values[first*columns:end*columns])
	})
}

// roundToNearest weighs the columns by importance, which may be nil.
func (r *Run) roundToNearest(typ gguf.Type, values []float32, columns int, importance []float32) ([]byte, error) {
	data, rowBytes := make([]byte, typ.RowBytes(len(values))), typ.RowBytes(columns)
	return data, r.inParallel(len(values)/columns, func(first, end int) error {
		own := values[first*columns : end*columns]
		return quantblock.Encode(typ, own, columns, importance, data[first*rowBytes:end*rowBytes])
	})
}

func roundingOf(typ gguf.Type, values []float32, columns int) gptq.Problem {
	p := problemOf(values, columns)
	p.Format = quantblock.Lookup(typ)
	return p
}

func problemOf(values []float32, columns int) gptq.Problem {
	return gptq.Problem{Rows: len(values) / columns, Read: func(first, _ int, dst []float32) error {
		copy(dst, values[first*columns:])
		return nil
	}}
}

// solve returns the weights that make up for a problem's shortfall, without rounding them.
func (r *Run) solve(ctx context.Context, f *gptq.Factor, p gptq.Problem) ([]float32, error) {
	result, err := f.Round(ctx, r.original.Pool(), p)
	return simd.AsFloats(result.Data), err
}

func (r *Run) pack(typ gguf.Type, data []byte, columns int) (*matmul.Matrix, error) {
	rowBytes := typ.RowBytes(columns)
	return matmul.Pack(r.original.Pool(), typ, len(data)/rowBytes, columns, storedRows(data, rowBytes))
}

// pack16Bit is for weights whose products need three digits.
func (r *Run) pack16Bit(values []float32, columns int) (*matmul.Matrix, error) {
	read := storedRows(simd.AsBytes(values), 4*columns)
	return matmul.Pack16Bit(r.original.Pool(), gguf.F32, len(values)/columns, columns, read)
}

func storedRows(data []byte, rowBytes int) matmul.ReadRows {
	return func(first, count int, _ *[]byte) ([]byte, error) { return data[first*rowBytes:][:count*rowBytes], nil }
}

// outputs returns x times some rows, [tokens][rows].
func (r *Run) outputs(x, values []float32, columns int) ([]float32, error) {
	m, err := r.pack16Bit(values, columns)
	if err != nil {
		return nil, err
	}
	out := make([]float32, len(x)/columns*m.Rows)
	r.original.Multiplier().Multiply(x, matmul.Product{Matrix: m, Out: out})
	return out, nil
}

// pickColumns returns the listed columns of some rows.
func pickColumns(values []float32, width int, columns []int) []float32 {
	picked := make([]float32, 0, len(values)/width*len(columns))
	for first := 0; first < len(values); first += width {
		for _, column := range columns {
			picked = append(picked, values[first+column])
		}
	}
	return picked
}

// pickPanelColumns is pickColumns for a matrix in panels.
func pickPanelColumns(m *linalg.Matrix, columns []int) *linalg.Matrix {
	picked := linalg.New(m.Rows, len(columns))
	for i, column := range columns {
		from := m.Panel(column&^(linalg.Tile-1), 0, m.Rows)[column%linalg.Tile:]
		to := picked.Panel(i&^(linalg.Tile-1), 0, m.Rows)[i%linalg.Tile:]
		for at := 0; at < len(from) && at < len(to); at += linalg.Tile {
			to[at] = from[at]
		}
	}
	return picked
}

// columnSquares returns the sum of squares in each column of some rows.
func columnSquares(values []float32, width int) []float32 {
	sums := make([]float32, width)
	for first := 0; first < len(values); first += width {
		simd.AddSquares(sums, values[first:])
	}
	return sums
}

func span(first, end int) []int {
	rows := make([]int, end-first)
	for i := range rows {
		rows[i] = first + i
	}
	return rows
}
