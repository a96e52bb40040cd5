package linalg

import (
	"math"
	"math/rand/v2"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Samples is rows of observations, laid out for sums of their products. Where the processor has the
// instructions they are kept in integers of 8 or 16 bits, with a step for each column.
// Samples that are multiplied must have the same number of rows.
type Samples struct {
	// Queue, if not nil, takes the products: see Matrix.Settle.
	Queue *gpu.Queue

	panels  Matrix
	inBytes bool
	runs    int         // of a panel, without its padding
	mixed   [][]float32 // each thread's rows on their way to bytes
	steps   []float32   // of each column, if in 16 bits
	buffer  gpu.Buffer
	onGPU   gpu.Panels
}

// Set copies x, which is [rows][columns], with each row times its scale.
func (s *Samples) Set(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	s.steps, s.inBytes = s.steps[:0], simd.HasBytes() && s.Queue == nil
	switch {
	case s.inBytes:
		s.setBytes(pool, x, columns, scales)
	case simd.HasInt16() && s.Queue == nil:
		s.setInt16(pool, x, columns, scales)
	default:
		s.setFloats(pool, x, columns, scales)
	}
}

func (s *Samples) setFloats(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	s.panels.Resize(len(scales), columns)
	s.runs = s.panels.Rows
	pool.Ranges(s.runs, Tile, func(_, first, end int) {
		for column := 0; column < columns; column += Tile {
			for row := first; row < end; row++ {
				scaleRow(s.panels.Panel(column, row, row+1), x, columns, scales, row, column)
			}
		}
	})
	if s.Queue != nil {
		s.onGPU = s.Queue.Reshape(&s.buffer, s.panels.Rows, s.panels.Columns)
		s.panels.Put(s.Queue, s.onGPU)
	}
}

// scaleRow fills dst from a row of x, from a column on, times the row's scale. What lies outside x is 0.
func scaleRow(dst, x []float32, columns int, scales []float32, row, column int) {
	if row >= len(scales) {
		clear(dst)
		return
	}
	count := min(len(dst), columns-column)
	simd.Affine(dst[:count], x[row*columns+column:], 0, scales[row])
	clear(dst[count:])
}

const (
	// mixedRows are multiplied by one Walsh-Hadamard matrix.
	mixedRows = 32
	// bandRows share each column's step, and bandRuns is their length in a panel.
	bandRows = 512
	bandRuns = simd.ByteHeader + bandRows/4
)

// setBytes first rotates the rows among themselves, which changes no sum of products. That spreads a rare
// large value, so rounding adds noise of under 1/10,000 of a column's variance, and has no bias.
func (s *Samples) setBytes(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	const strip = 4 * Tile
	rows := (len(scales) + mixedRows - 1) / mixedRows * mixedRows
	s.runs = rows/4 + (rows+bandRows-1)/bandRows*simd.ByteHeader
	s.panels.Resize(s.runs, columns)
	for len(s.mixed) < pool.Threads() {
		s.mixed = append(s.mixed, nil)
	}
	// Without signs, a column's mean would gather in one row.
	signed, random := make([]float32, len(scales)), rand.NewPCG(1, 1)
	for row, scale := range scales {
		signed[row] = scale * float32(1-2*int(random.Uint64()>>63)) / float32(math.Sqrt(mixedRows))
	}
	pool.Ranges(s.panels.Columns, strip, func(worker, first, end int) {
		width := end - first
		mixed := matmul.Grow(s.mixed[worker], bandRows*strip)
		s.mixed[worker] = mixed
		for band := 0; band < rows; band += bandRows {
			count := min(bandRows, rows-band)
			for row := range count {
				scaleRow(mixed[row*width:][:width], x, columns, signed, band+row, first)
				if next := row + 1; next%mixedRows == 0 {
					simd.Butterflies(mixed[(next-mixedRows)*width:next*width], width, mixedRows*width)
				}
			}
			for column := first; column < end; column += Tile {
				simd.ToBytes(s.panels.Panel(column, band/bandRows*bandRuns, s.runs), mixed[column-first:], count, width)
			}
		}
	})
}

func (s *Samples) setInt16(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	const widest = 8 * Tile
	s.panels.Resize((len(scales)+1)/2, columns)
	s.runs, s.steps = s.panels.Rows, matmul.Grow(s.steps, s.panels.Columns)
	strip := min(widest, roundUp(1+columns/pool.Threads()))
	pool.Ranges(s.panels.Columns, strip, func(_, first, end int) {
		var a, b, inverses [widest]float32
		read := func(dst []float32, row int) { scaleRow(dst[:end-first], x, columns, scales, row, first) }
		steps := s.steps[first:end]
		clear(steps)
		for row := range scales {
			read(a[:], row)
			simd.AddSquares(steps, a[:])
		}
		for i, squares := range steps {
			steps[i] = simd.Int16Step(squares)
			inverses[i] = 1 / steps[i]
		}
		for row := range s.panels.Rows {
			read(a[:], 2*row)
			read(b[:], 2*row+1)
			for i := 0; i < len(steps); i += Tile {
				simd.PairInt16(s.panels.Panel(first+i, row, row+1), a[i:], b[i:], inverses[i:])
			}
		}
	})
}

// tasksPerThread is enough that no thread waits long for the last task.
const tasksPerThread = 8

// AddProduct adds aᵀb to m.
func (m *Matrix) AddProduct(pool *parallel.Pool, a, b *Samples) { m.addProduct(pool, a, b, gpu.Whole) }

// AddGram adds aᵀa to the squares of m on and above its diagonal.
func (m *Matrix) AddGram(pool *parallel.Pool, a *Samples) { m.addProduct(pool, a, a, gpu.Upper) }

func (m *Matrix) addProduct(pool *parallel.Pool, left, right *Samples, kind gpu.Sum) {
	if left.Queue != nil {
		m.addOnGPU(left, right, kind)
		return
	}
	// This much of a stays in the second cache while all of b goes by.
	const band = 4 * Tile
	a, b, depth := &left.panels, &right.panels, 512
	if left.inBytes {
		depth = bandRuns
	}
	// With many threads, a band's columns are shared out too.
	bands := (m.Rows + band - 1) / band
	pieces := min(1+tasksPerThread*(pool.Threads()-1)/bands, m.Columns/Tile)
	pool.Run(bands*pieces, func(_, task int) {
		firstRow, piece := task/pieces*band, task%pieces
		endRow := min(m.Rows, firstRow+band)
		for first := 0; first < left.runs; first += depth {
			end := min(left.runs, first+depth)
			for column := piece * Tile; column < m.Columns; column += pieces * Tile {
				for row := firstRow; row < endRow && (kind == gpu.Whole || row <= column); row += Tile {
					out, x, y := m.Square(row, column), a.Panel(row, first, end), b.Panel(column, first, end)
					switch {
					case left.inBytes:
						simd.AddByteProduct(out, x, y)
					case len(left.steps) > 0:
						simd.AddInt16Product(out, x, y, left.steps[row:], right.steps[column:])
					default:
						simd.AddProduct(out, x, y, 1)
					}
				}
			}
		}
	})
}
