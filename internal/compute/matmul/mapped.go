package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Mapped is rows in GGUF's layout, in a mapped file. A product makes each panel in its thread's buffer as it goes,
// and so gives the bits of packed weights.
type Mapped struct {
	Data []byte
	File *mmap.File
	// Reader guards each reading of Data. A product's results count only if its Err is nil afterwards.
	Reader *mmap.Reader
	// Paged says that the rows are often not in memory, so a product first asks for all of them.
	Paged bool
}

// Map returns a matrix that reads its rows where they lie, or nil if the type has no panels of its own,
// or the rows end within a block.
func Map(t gguf.Type, columns int, rows Mapped) *Matrix {
	f := formats[t]
	if f == nil || t == gguf.I8 || len(rows.Data) == 0 || columns%f.size != 0 {
		return nil
	}
	m := newMatrix(f, len(rows.Data)/t.RowBytes(columns), columns)
	m.mapped = &rows
	rows.Reader.Add(rows.File)
	return m
}

// Mapped returns nil once the matrix has panels of its own.
func (m *Matrix) Mapped() *Mapped { return m.mapped }

// Reads returns the number of products that have read the mapped rows.
func (m *Matrix) Reads() int { return m.reads }

// Ways is how the current level runs a type, and the room that some weights of it take.
type Ways struct {
	// Reads says that there are kernels for mapped rows. The plain Go that stands in for them takes many times
	// as long as a product.
	Reads bool
	// Stays says that those kernels are about as fast as the panels'.
	Stays bool
	// PanelBytes is the size of the panels.
	PanelBytes int64
}

// WaysOf needs a type that Pack takes.
func WaysOf(t gguf.Type, weights int64) Ways {
	f := formats[t]
	if f == nil {
		return Ways{PanelBytes: WaysOf(gguf.BF16, weights).PanelBytes}
	}
	k := f.kernels()
	return Ways{
		Reads:      k.transpose != nil || k.expand != nil,
		Stays:      permuted(simd.Current(), t) != nil,
		PanelBytes: weights / int64(f.size) * int64(f.blockBytes) / panel.Rows,
	}
}

// PackedBytes returns the size of the matrix's panels, whether it has them or not.
func (m *Matrix) PackedBytes() int { return m.panels() * m.panelBytes }

// Repack gives mapped matrices panels, which lie together so that even small ones are in huge pages. It lets go of
// the rows' pages as it copies them. After an error the matrices are as they were.
func Repack(pool *parallel.Pool, matrices []*Matrix) error {
	size := 0
	for _, m := range matrices {
		size += m.PackedBytes()
		if len(m.mapped.Data) > releasedBytes { // the allocator may touch all of the panels at once
			mmap.ReleasePart(m.mapped.Data)
		}
	}
	data := Allocate(size)
	pieces, buffers := cutPieces(matrices, data), make([]packBuffers, pool.Threads())
	pool.Run(len(pieces), func(worker, index int) {
		p := pieces[index]
		m := p.matrix
		m.mapped.Reader.Guard(func() {
			for i := p.first; i < p.end; i++ {
				buffers[worker].pack(m, p.panels[i*m.panelBytes:], m.storedRows(i, i+1))
			}
		})
		mmap.ReleasePart(m.storedRows(p.first, p.end))
	})
	for i, m := range matrices {
		if i == 0 || m.mapped.Reader != matrices[i-1].mapped.Reader {
			if err := m.mapped.Reader.Err(); err != nil {
				return err
			}
		}
	}
	for _, m := range matrices {
		size := m.PackedBytes()
		m.data, m.mapped, data = data[:size:size], nil, data[size:]
	}
	return nil
}

const (
	pieceBytes    = hugePage
	releasedBytes = 32 << 20
)

// piece is some panels of a matrix, and the place for all of that matrix's.
type piece struct {
	matrix     *Matrix
	panels     []byte
	first, end int
}

func cutPieces(matrices []*Matrix, data []byte) (pieces []piece) {
	for _, m := range matrices {
		step := ceilDivide(pieceBytes, m.panelBytes)
		for first := 0; first < m.panels(); first += step {
			pieces = append(pieces, piece{m, data, first, min(first+step, m.panels())})
		}
		data = data[m.PackedBytes():]
	}
	return pieces
}

// storedRows returns the mapped rows of some panels.
func (m *Matrix) storedRows(first, end int) []byte {
	return m.mapped.Data[first*panel.Rows*m.rowBytes : min(end*panel.Rows, m.Rows)*m.rowBytes]
}

// panelsOf returns some panels, which for a mapped matrix it makes in the thread's buffer.
func (w *workerBuffers) panelsOf(m *Matrix, first, end int) []byte {
	if m.mapped == nil {
		return m.data[first*m.panelBytes : end*m.panelBytes]
	}
	w.panels = grow(w.panels, (end-first)*m.panelBytes)
	m.mapped.Reader.Guard(func() {
		for index := first; index < end; index++ {
			w.pack(m, w.panels[(index-first)*m.panelBytes:], m.storedRows(index, index+1))
		}
	})
	return w.panels
}

// ahead returns how far past some panels their product is to prefetch. Those of a mapped matrix are in cache,
// so it brings the rows of the next.
func (m *Matrix) ahead(usual int, panels []byte, next int) int {
	if m.mapped == nil {
		return usual
	}
	return int(address(m.mapped.Data)-address(panels)) + next*panel.Rows*m.rowBytes
}

// multiplyCodebook is multiplyQuantized for a panel's mapped rows in a codebook format.
func (w *workerBuffers) multiplyCodebook(out []float32, m *Matrix, index int, in *input) {
	m.mapped.Reader.Guard(func() {
		rows := m.storedRows(index, index+1)
		if in.tiles[0].wide {
			w.expand(in.kernels, m, rows)
		}
		for i := range in.tiles {
			t := &in.tiles[i]
			results, input := &out[t.first*bandRows], &in.of(t, 0)[0]
			if t.wide {
				t.run(&w.wide[0], input, in.blocks, results, bandRows, 0)
			} else {
				t.run(w.wholePanel(m, rows), input, in.blocks, results, bandRows, panel.Strip*m.rowBytes)
			}
		}
	})
}

// requesting is the round that asks for the rows of paged matrices, so that the disk reads them all at once.
type requesting Multiplier

func (m *requesting) Task(_, index int) { m.paged[index].File.Request(m.paged[index].Data) }
