package lazytensor

import (
	"encoding/binary"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// FloatType returns the type for values that are computed from the matrix's.
func (m Matrix) FloatType() gguf.Type {
	if quantblock.IsFloat(m.Type) {
		return m.Type
	}
	return gguf.F16
}

// As returns the same values in a float type.
func (m Matrix) As(t gguf.Type) Matrix {
	if t == m.Type {
		return m
	}
	return New(t, m.Rows, m.Columns, nil, m.Floats)
}

// Map returns a matrix of a float type, whose rows are m's after change.
func (m Matrix) Map(t gguf.Type, change func(row int, values []float32) error) Matrix {
	return New(t, m.Rows, m.Columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		err := m.Floats(first, count, dst, scratch)
		for i := 0; i < count && err == nil; i++ {
			err = change(first+i, dst[i*m.Columns:][:m.Columns])
		}
		return err
	})
}

// Reshaped returns the values in rows of another length, and then in F32.
func (m Matrix) Reshaped(columns int) Matrix {
	if m.Columns == columns {
		return m
	}
	floats := func(first, count int, dst []float32, scratch *[]byte) error {
		from, end := first*columns/m.Columns, ((first+count)*columns+m.Columns-1)/m.Columns
		values := make([]float32, (end-from)*m.Columns)
		err := m.Floats(from, end-from, values, scratch)
		copy(dst, values[first*columns-from*m.Columns:][:count*columns])
		return err
	}
	return New(gguf.F32, m.Rows*m.Columns/columns, columns, nil, floats)
}

// Slice returns count of the rows, from start on.
func (m Matrix) Slice(start, count int) Matrix {
	s := New(m.Type, count, m.Columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		return m.Read(start+first, count, scratch)
	}, nil)
	if m.floats != nil {
		s.floats = func(first, count int, dst []float32, scratch *[]byte) error {
			return m.Floats(start+first, count, dst, scratch)
		}
	}
	return s
}

// Stack returns the rows of matrices of one shape, one matrix after another.
func Stack(parts []Matrix) Matrix {
	s, each := parts[0], parts[0].Rows
	if len(parts) == 1 {
		return s
	}
	visit := func(first, count int, part func(m Matrix, first, count, done int) error) (err error) {
		for done, taken := 0, 0; done < count && err == nil; done += taken {
			within := (first + done) % each
			taken = min(count-done, each-within)
			err = part(parts[(first+done)/each], within, taken, done)
		}
		return err
	}
	s.Rows, s.file = each*len(parts), nil
	s.floats = func(first, count int, dst []float32, scratch *[]byte) error {
		return visit(first, count, func(m Matrix, first, count, done int) error {
			return m.Floats(first, count, dst[done*m.Columns:], scratch)
		})
	}
	s.bytes = func(first, count int, scratch *[]byte) ([]byte, error) {
		if first%each+count <= each {
			return parts[first/each].Read(first%each, count, scratch)
		}
		out := Grow(scratch, count*s.Type.RowBytes(s.Columns))[:0]
		err := visit(first, count, func(m Matrix, first, count, _ int) error {
			data, err := m.Read(first, count, nil)
			out = append(out, data...)
			return err
		})
		return out, err
	}
	if slices.ContainsFunc(parts, func(m Matrix) bool { return m.Type != s.Type }) {
		s.Type, s.bytes = gguf.F32, nil
	} else if !slices.ContainsFunc(parts, func(m Matrix) bool { return m.floats != nil }) {
		s.floats = nil
	}
	return s
}

// Interleaved reorders each run of some rows, so that its rows i and run/2+i become 2i and 2i+1.
func (m Matrix) Interleaved(run int) Matrix {
	cover := func(first, count int) (start, length int) {
		start = first / run * run
		return start, (first+count+run-1)/run*run - start
	}
	out := New(m.Type, m.Rows, m.Columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		start, length := cover(first, count)
		data, err := m.Read(start, length, nil)
		if err != nil {
			return nil, err
		}
		size := m.Type.RowBytes(m.Columns)
		return Interleave(Grow(scratch, count*size), data, first-start, size, run), nil
	}, nil)
	if m.floats != nil {
		out.floats = func(first, count int, dst []float32, scratch *[]byte) error {
			start, length := cover(first, count)
			values := make([]float32, length*m.Columns)
			err := m.Floats(start, length, values, scratch)
			Interleave(dst, values, first-start, m.Columns, run)
			return err
		}
	}
	return out
}

// Interleave fills dst with items of src in the order of Interleaved, from the given one on.
func Interleave[T any](dst, src []T, first, size, run int) []T {
	for i := range len(dst) / size {
		within := (first + i) % run
		copy(dst[i*size:][:size], src[(first+i-within+within/2+within%2*(run/2))*size:])
	}
	return dst
}

// Transposed returns the transpose. Each reading of it reads all of m.
func (m Matrix) Transposed() Matrix {
	if m.floats == nil && quantblock.IsFloat(m.Type) {
		return New(m.Type, m.Columns, m.Rows, func(first, count int, scratch *[]byte) ([]byte, error) {
			out := Grow(scratch, count*m.Type.RowBytes(m.Rows))
			return out, m.view(0, m.Rows, nil, func(data []byte) error {
				m.transpose(out, data, first, count)
				return nil
			})
		}, nil)
	}
	return New(m.FloatType(), m.Columns, m.Rows, nil, func(first, _ int, dst []float32, _ *[]byte) error {
		values, err := m.All()
		for i := range dst {
			dst[i] = values[i%m.Rows*m.Columns+first+i/m.Rows]
		}
		return err
	})
}

// transpose writes count of m's columns as rows. It reads four rows straight through,
// and makes one wide store where it would make four scattered ones.
func (m Matrix) transpose(out, data []byte, first, count int) {
	size := m.Type.BlockBytes()
	run := func(row int) []byte { return data[(row*m.Columns+first)*size:][:count*size] }
	order, row := binary.LittleEndian, 0
	for ; row+4 <= m.Rows; row += 4 {
		a, b, c, d := run(row), run(row+1), run(row+2), run(row+3)
		for from, to := 0, row*size; from < len(a); from, to = from+size, to+m.Rows*size {
			if size == 4 {
				order.PutUint64(out[to:], uint64(order.Uint32(a[from:]))|uint64(order.Uint32(b[from:]))<<32)
				order.PutUint64(out[to+8:], uint64(order.Uint32(c[from:]))|uint64(order.Uint32(d[from:]))<<32)
			} else {
				order.PutUint64(out[to:], uint64(order.Uint16(a[from:]))|uint64(order.Uint16(b[from:]))<<16|
					uint64(order.Uint16(c[from:]))<<32|uint64(order.Uint16(d[from:]))<<48)
			}
		}
	}
	for ; row < m.Rows; row++ {
		for column := range count {
			copy(out[(column*m.Rows+row)*size:][:size], run(row)[column*size:])
		}
	}
}
