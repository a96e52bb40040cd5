// Package lazytensor has matrices that are read lazily, some rows at a time, and the ways to
// make one from others. So a tensor of any size goes from a checkpoint's layout to
// GGUF's in little memory.
package lazytensor

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// Matrix may be read concurrently. A vector is one row.
type Matrix struct {
	Type          gguf.Type
	Rows, Columns int

	// At least one is set. Without bytes the floats are rounded to Type, and without
	// floats the bytes are decoded. With both, the floats may be the more exact.
	bytes  BytesFunc
	floats FloatsFunc
	// file, if not nil, is the mapping that holds stored, of which bytes returns a part.
	file   *mmap.File
	stored []byte
}

// BytesFunc returns rows in GGUF's layout, for which it may use and grow *scratch.
type BytesFunc func(first, count int, scratch *[]byte) ([]byte, error)

// FloatsFunc fills dst, which has the size of the rows.
type FloatsFunc func(first, count int, dst []float32, scratch *[]byte) error

// New returns a matrix that is read by the functions, of which one may be nil.
func New(t gguf.Type, rows, columns int, bytes BytesFunc, floats FloatsFunc) Matrix {
	return Matrix{Type: t, Rows: rows, Columns: columns, bytes: bytes, floats: floats}
}

// Stored returns a matrix that lies in data. If that is a part of a mapped file, reading the
// matrix fails once the file has changed.
func Stored(t gguf.Type, rows, columns int, data []byte) Matrix {
	rowBytes := t.RowBytes(columns)
	m := New(t, rows, columns, func(first, count int, _ *[]byte) ([]byte, error) {
		end := (first + count) * rowBytes
		return data[first*rowBytes : end : end], nil
	}, nil)
	m.file, m.stored = mmap.Holding(data), data
	return m
}

// Of returns an F32 matrix of some values.
func Of(values []float32, columns int) Matrix {
	return Stored(gguf.F32, len(values)/columns, columns, appendFloats(nil, values))
}

func (m Matrix) check(first, count int) error {
	if first < 0 || count < 0 || count > m.Rows-first {
		return fmt.Errorf("it has %d rows, not %d from row %d on", m.Rows, count, first)
	}
	return nil
}

// Read returns count rows from first on, in Type. The result is read-only, and may lie in
// *scratch, which grows as needed. A nil scratch allocates. It is never a part of a mapped
// file, which could change after Read has returned.
func (m Matrix) Read(first, count int, scratch *[]byte) ([]byte, error) {
	if err := m.check(first, count); err != nil || count == 0 {
		return nil, err
	}
	if m.file != nil {
		out := Grow(scratch, count*m.Type.RowBytes(m.Columns))
		return out, m.view(first, count, nil, func(data []byte) error {
			copy(out, data)
			return nil
		})
	}
	if m.bytes != nil {
		return m.bytes(first, count, scratch)
	}
	values := make([]float32, count*m.Columns)
	if err := m.floats(first, count, values, scratch); err != nil {
		return nil, err
	}
	out := Grow(scratch, count*m.Type.RowBytes(m.Columns))
	if m.Type == gguf.F32 {
		return appendFloats(out[:0], values), nil
	}
	return out, quantblock.Encode(m.Type, values, m.Columns, nil, out)
}

// Mapped returns some rows where they lie, and their file, under whose guard they must be read.
// The file is nil if they lie in none.
func (m Matrix) Mapped(first, count int) ([]byte, *mmap.File) {
	if m.file == nil || m.check(first, count) != nil {
		return nil, nil
	}
	rowBytes := m.Type.RowBytes(m.Columns)
	return m.stored[first*rowBytes:][:count*rowBytes], m.file
}

// Floats puts the values of count rows from first on into the start of dst.
func (m Matrix) Floats(first, count int, dst []float32, scratch *[]byte) error {
	if err := m.check(first, count); err != nil || count == 0 {
		return err
	}
	size := count * m.Columns
	if len(dst) < size {
		return fmt.Errorf("%d values do not fit a buffer of %d", size, len(dst))
	}
	if m.floats != nil {
		return m.floats(first, count, dst[:size], scratch)
	}
	if row, file := m.Mapped(first, count); file != nil && count == 1 && scratch != nil { // as of an embedding
		data := Grow(scratch, len(row))
		if err := file.CopyPart(data, row); err != nil {
			return err
		}
		return quantblock.Decode(m.Type, data, dst[:size])
	}
	return m.view(first, count, scratch, func(data []byte) error { return quantblock.Decode(m.Type, data, dst[:size]) })
}

// view lends some rows' bytes to use, without copying them.
func (m Matrix) view(first, count int, scratch *[]byte, use func(data []byte) error) error {
	return m.file.Read(func() error {
		data, err := m.bytes(first, count, scratch)
		if err != nil {
			return err
		}
		return use(data)
	})
}

// All returns every value.
func (m Matrix) All() ([]float32, error) {
	values := make([]float32, m.Rows*m.Columns)
	return values, m.Floats(0, m.Rows, values, nil)
}

// Grow returns size bytes of *scratch, which may be nil or too small.
func Grow(scratch *[]byte, size int) []byte {
	if scratch == nil {
		return make([]byte, size)
	}
	*scratch = slices.Grow((*scratch)[:0], size)[:size]
	return *scratch
}

func appendFloats(data []byte, values []float32) []byte {
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
	}
	return data
}
