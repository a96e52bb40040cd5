// Package matmul multiplies weights of every format by float32 inputs, and runs attention on the same
// kernels.
//
// Products are batch invariant. An output depends only on its row and its token: not on the
// thread count, and not on how many tokens are multiplied together.
package matmul

import (
	"fmt"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/spill"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// Matrix is weights, packed into panels or in a mapped file. Its values never change.
type Matrix struct {
	Rows, Columns int

	format     *format
	blocks     int // in a row, the last padded with zeros
	rowBytes   int // as stored
	panelBytes int
	data       []byte
	steps      []float32   // of each row, for int16Format
	remote     Remote      // in place of data
	mapped     *Mapped     // likewise
	spilled    *spill.Part // the file that data lies in, or nil
	reads      int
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

func newMatrix(f *format, rows, columns int) *Matrix {
	m := &Matrix{Rows: rows, Columns: columns, format: f, blocks: ceilDivide(columns, f.size)}
	m.rowBytes, m.panelBytes = f.typ.RowBytes(columns), m.blocks*f.blockBytes
	return m
}

func packAs(pool *parallel.Pool, f *format, rows, columns int, read ReadRows) (*Matrix, error) {
	m := newMatrix(f, rows, columns)
	m.data = Allocate(m.PackedBytes())

	workers := make([]struct {
		packBuffers
		scratch []byte
		err     error
	}, pool.Threads())
	pool.Ranges(m.panels(), min(8, 1+m.panels()/(2*pool.Threads())), func(worker, first, end int) {
		w := &workers[worker]
		for index := first; index < end && w.err == nil; index++ {
			var src []byte
			count := min(panel.Rows, rows-index*panel.Rows)
			src, w.err = read(index*panel.Rows, count, &w.scratch)
			if w.err == nil {
				w.pack(m, m.data[index*m.panelBytes:], src[:count*m.rowBytes])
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

// Spill moves the panels to a file. Once that is mapped, each product reads them and lets go of their pages.
func (m *Matrix) Spill(p *spill.Part) {
	p.Take(&m.data)
	m.spilled = p
}

// Bytes returns the size of the weights, all of which a product reads.
func (m *Matrix) Bytes() int {
	if m.mapped != nil {
		return len(m.mapped.Data)
	}
	return len(m.data)
}

func (m *Matrix) panels() int { return ceilDivide(m.Rows, panel.Rows) }

// packBuffers are one thread's.
type packBuffers struct {
	wide   []byte // one widened panel
	staged []byte // the stored rows of a matrix's last panel
}

// wholePanel returns the start of a panel's stored rows, and zeros for any that are missing.
func (b *packBuffers) wholePanel(m *Matrix, rows []byte) *byte {
	if len(rows) == panel.Rows*m.rowBytes {
		return &rows[0]
	}
	b.staged = grow(b.staged, panel.Rows*m.rowBytes)
	clear(b.staged[copy(b.staged, rows):])
	return &b.staged[0]
}

// expand leaves in wide the panel of a codebook format's stored rows.
func (b *packBuffers) expand(k *kernels, m *Matrix, rows []byte) {
	b.wide = grow(b.wide, m.blocks*m.format.wideBytes)
	k.expand(&b.wide[0], b.wholePanel(m, rows), m.blocks, m.rowBytes, panel.Strip*m.rowBytes)
}

// pack makes a panel of stored rows at the start of dst.
func (b *packBuffers) pack(m *Matrix, dst, rows []byte) {
	dst = dst[:m.panelBytes]
	switch k := m.format.kernels(); {
	case k.transpose != nil && m.Columns%m.format.size == 0:
		k.transpose(&dst[0], b.wholePanel(m, rows), m.blocks, m.rowBytes, panel.Strip*m.rowBytes)
	case k.expand != nil:
		b.expand(k, m, rows)
		k.narrow(&dst[0], &b.wide[0], m.blocks)
	default:
		m.packPlainly(dst, rows)
	}
}

// packPlainly is the reference of the transposers.
func (m *Matrix) packPlainly(dst, src []byte) {
	f := m.format
	clear(dst)
	switch {
	case f.codec != nil:
		b := spareBlocks.Get().(*quantblock.Block)
		defer spareBlocks.Put(b)
		for index := range m.blocks {
			for row := range len(src) / m.rowBytes {
				f.codec.UnpackAt(src[row*m.rowBytes:], index, b)
				f.layout.Put(dst[index*f.blockBytes:], row, b, &f.fields)
			}
		}
	case f == paired || f == int16Format:
		transpose(view[uint32](dst), view[uint32](src), m.Columns/2)
	case f.typ.BlockBytes() == 2:
		transpose(view[uint16](dst), view[uint16](src), m.Columns)
	default:
		transpose(view[uint32](dst), view[uint32](src), m.Columns)
	}
}

// spareBlocks saves the products of a mapped matrix an allocation.
var spareBlocks = sync.Pool{New: func() any { return new(quantblock.Block) }}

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
