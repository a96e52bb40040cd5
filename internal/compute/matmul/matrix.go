// Package matmul multiplies weights of every format by float32 inputs, and runs attention on the same
// kernels.
//
// Products are batch invariant. An output depends only on its row and its token: not on the
// thread count, and not on how many tokens are multiplied together.
package matmul

import (
	"encoding/binary"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// Matrix is weights packed into panels. Its values do not change after Pack.
type Matrix struct {
	Rows, Columns int

	format     *format
	blocks     int // in a row, the last padded with zeros
	panelBytes int
	data       []byte
	steps      []float32 // of each row, for int16Format
	remote     Remote    // in place of data
}

// ReadRows returns count rows in GGUF layout, for which it may use and grow *scratch.
type ReadRows func(first, count int, scratch *[]byte) ([]byte, error)

// Pack reads a matrix and lays it out for the kernels.
func Pack(pool *parallel.Pool, t gguf.Type, rows, columns int, read ReadRows) (*Matrix, error) {
	if err := quantblock.Supported(t); err != nil {
		return nil, err
	}
	if rows <= 0 || columns <= 0 || columns%t.BlockSize() != 0 {
		return nil, fmt.Errorf("%d rows of %d columns are not a matrix of whole %s blocks of %d",
			rows, columns, t, t.BlockSize())
	}
	if quantblock.RunsAsBF16(t) {
		return packAs(pool, formats[gguf.BF16], rows, columns, widened(t, columns, read))
	}
	return packAs(pool, formats[t], rows, columns, read)
}

// widened reads rows of a type that has no kernels of its own as BF16.
func widened(t gguf.Type, columns int, read ReadRows) ReadRows {
	return func(first, count int, scratch *[]byte) ([]byte, error) {
		src, err := read(first, count, new([]byte))
		if err != nil {
			return nil, err
		}
		*scratch = grow(*scratch, count*gguf.BF16.RowBytes(columns))
		quantblock.WidenToBF16(t, src[:count*t.RowBytes(columns)], *scratch)
		return *scratch, nil
	}
}

func packAs(pool *parallel.Pool, f *format, rows, columns int, read ReadRows) (*Matrix, error) {
	m := &Matrix{Rows: rows, Columns: columns, format: f, blocks: ceilDivide(columns, f.size)}
	m.panelBytes = m.blocks * f.blockBytes
	m.data = Allocate(m.panels() * m.panelBytes)

	workers := make([]struct {
		scratch []byte
		err     error
	}, pool.Threads())
	pool.Ranges(m.panels(), 8, func(worker, first, end int) {
		w := &workers[worker]
		for index := first; index < end && w.err == nil; index++ {
			var src []byte
			count := min(panel.Rows, rows-index*panel.Rows)
			src, w.err = read(index*panel.Rows, count, &w.scratch)
			if w.err == nil {
				m.packPanel(m.panel(index), src, count)
			}
		}
	})
	for _, w := range workers {
		if w.err != nil {
			return nil, w.err
		}
	}
	return m, nil
}

func ceilDivide(a, b int) int { return (a + b - 1) / b }

// Clone returns a copy in memory of its own.
func (m *Matrix) Clone() *Matrix {
	clone := *m
	clone.data = Allocate(len(m.data))
	copy(clone.data, m.data)
	return &clone
}

// Bytes returns the size of the packed weights, all of which a product reads.
func (m *Matrix) Bytes() int { return len(m.data) }

func (m *Matrix) panels() int { return ceilDivide(m.Rows, panel.Rows) }

func (m *Matrix) panel(index int) []byte { return m.data[index*m.panelBytes:][:m.panelBytes] }

func (m *Matrix) packPanel(dst, src []byte, rows int) {
	f := m.format
	rowBytes, blockBytes := f.typ.RowBytes(m.Columns), f.typ.BlockBytes()
	src = src[:rows*rowBytes]
	switch {
	case f.codec != nil:
		var b quantblock.Block
		for index := range m.blocks {
			for row := range rows {
				f.codec.UnpackAt(src[row*rowBytes:], index, &b)
				f.packBlock(dst[index*f.blockBytes:], row, &b)
			}
		}
	case f == paired || f == int16Format:
		transpose(view[uint32](dst), view[uint32](src), m.Columns/2)
	case blockBytes == 2:
		transpose(view[uint16](dst), view[uint16](src), m.Columns)
	default:
		transpose(view[uint32](dst), view[uint32](src), m.Columns)
	}
}

// transpose copies [row][columns] to [column][panel.Rows], a cache-sized strip at a time.
func transpose[T any](dst, src []T, columns int) {
	const strip = 128
	for first := 0; first < columns; first += strip {
		count := min(strip, columns-first)
		out := view[[panel.Rows]T](dst[first*panel.Rows:][:count*panel.Rows])
		for row := range len(src) / columns {
			for i, v := range src[row*columns+first:][:len(out)] {
				out[i][row%panel.Rows] = v
			}
		}
	}
}

func (f *format) packBlock(dst []byte, row int, b *quantblock.Block) {
	l := &f.layout
	binary.LittleEndian.PutUint16(dst[2*row:], b.D)
	if l.HasMin {
		binary.LittleEndian.PutUint16(dst[l.DMinAt+2*row:], b.DMin)
	}
	if l.Size > l.Group {
		for g := range l.Groups() {
			if l.Nibbles {
				dst[l.MinAt(g, row)] = uint8(b.Scales[g]) | b.Mins[g]<<4
				continue
			}
			dst[l.ScaleAt(g, row)] = uint8(b.Scales[g])
			if l.HasMin {
				dst[l.MinAt(g, row)] = b.Mins[g]
			}
		}
	}
	for unit := range l.Size / panel.Unit {
		codes, vectors := (*[panel.Unit]byte)(b.Codes[unit*panel.Unit:]), dst[l.CodesAt+unit*l.UnitBytes+4*row:]
		for step, fields := range &f.fields {
			four := binary.LittleEndian.Uint32(codes[4*step:])
			for _, field := range fields {
				lane := vectors[field.Offset:][:4]
				bits := four & field.Mask >> (field.Place & 7) << (field.Shift & 7)
				binary.LittleEndian.PutUint32(lane, binary.LittleEndian.Uint32(lane)|bits)
			}
		}
	}
}
