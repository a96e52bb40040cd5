package linalg

import (
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Samples is rows of observations, laid out for sums of their products. Where the
// processor has the instructions they are kept in 16 bits, two rows to a word: that
// rounding is finer than the 8 bits in which a quantized product sees its inputs.
type Samples struct {
	// Queue, if not nil, takes the products: see Matrix.Settle.
	Queue *gpu.Queue

	panels Matrix
	paired bool      // in bfloat16
	steps  []float32 // of each column, if in integers
	buffer gpu.Buffer
	onGPU  gpu.Panels
}

// Set copies x, which is [rows][columns], with each row times its scale.
func (s *Samples) Set(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	s.steps = s.steps[:0]
	if simd.HasInt16() && s.Queue == nil {
		s.setInt16(pool, x, columns, scales)
		return
	}
	rows, together := len(scales), 1
	s.paired = simd.HasPairs() && s.Queue == nil
	if s.paired {
		together = 2
	}
	s.panels.Resize((rows+together-1)/together, columns)
	pool.Ranges(s.panels.Rows, Tile, func(_, first, end int) {
		var padded [2][Tile]float32
		run := func(row, column int) ([]float32, float32) {
			if row < rows && column+Tile <= columns {
				return x[row*columns+column:], scales[row]
			}
			values := padded[row%2][:]
			clear(values)
			if row >= rows {
				return values, 0
			}
			copy(values, x[row*columns+column:(row+1)*columns])
			return values, scales[row]
		}
		for column := 0; column < columns; column += Tile {
			for row := first; row < end; row++ {
				out := s.panels.Panel(column, row, row+1)
				if a, aScale := run(row*together, column); s.paired {
					b, bScale := run(2*row+1, column)
					simd.Pair(out, a, b, aScale, bScale)
				} else {
					simd.Affine(out, a, 0, aScale)
				}
			}
		}
	})
	if s.Queue != nil {
		s.onGPU = s.Queue.Reshape(&s.buffer, s.panels.Rows, s.panels.Columns)
		s.panels.Put(s.Queue, s.onGPU)
	}
}

func (s *Samples) setInt16(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	const widest = 8 * Tile
	s.panels.Resize((len(scales)+1)/2, columns)
	s.steps = matmul.Grow(s.steps, s.panels.Columns)
	strip := min(widest, roundUp(1+columns/pool.Threads()))
	pool.Ranges(s.panels.Columns, strip, func(_, first, end int) {
		var a, b, inverses [widest]float32
		read := func(dst []float32, row int) {
			dst = dst[:min(end, columns)-first]
			if row < len(scales) {
				simd.Affine(dst, x[row*columns+first:], 0, scales[row])
			} else {
				clear(dst)
			}
		}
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
	const band, depth = 4 * Tile, 512
	a, b, add := &left.panels, &right.panels, simd.AddProduct
	if left.paired {
		add = simd.AddPairProduct
	}
	// With many threads, a band's columns are shared out too.
	bands := (m.Rows + band - 1) / band
	pieces := min(1+tasksPerThread*(pool.Threads()-1)/bands, m.Columns/Tile)
	pool.Run(bands*pieces, func(_, task int) {
		firstRow, piece := task/pieces*band, task%pieces
		endRow := min(m.Rows, firstRow+band)
		for first := 0; first < a.Rows; first += depth {
			end := min(a.Rows, first+depth)
			for column := piece * Tile; column < m.Columns; column += pieces * Tile {
				for row := firstRow; row < endRow && (kind == gpu.Whole || row <= column); row += Tile {
					out, x, y := m.Square(row, column), a.Panel(row, first, end), b.Panel(column, first, end)
					if len(left.steps) > 0 {
						simd.AddInt16Product(out, x, y, left.steps[row:], right.steps[column:])
					} else {
						add(out, x, y, 1)
					}
				}
			}
		}
	})
}
