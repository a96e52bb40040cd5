package linalg

import (
	"math"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Cholesky is the upper triangular U of a positive definite UᵀU.
type Cholesky struct {
	// Upper holds U in its squares on and above the diagonal, and Uᵀ in those below.
	Upper    *Matrix
	inverses *Matrix // of U's diagonal squares, one under another

	// With a Queue, OnGPU is a copy of Upper.
	Queue              *gpu.Queue
	OnGPU, gpuInverses gpu.Panels
}

// Factor factors m in place, from its squares on and above the diagonal. It
// returns false if m is not positive definite to the precision at hand. q may be nil.
func Factor(pool *parallel.Pool, q *gpu.Queue, m *Matrix) (*Cholesky, bool) {
	c := &Cholesky{Upper: m, inverses: New(m.Rows, Tile)}
	if q != nil {
		return c, c.factorOnGPU(pool, q)
	}
	for row := 0; row < m.Rows; row += Tile {
		band := row / bandHeight * bandHeight
		if row == band {
			c.eliminateBand(pool, band)
		}
		// The diagonal square is factored beside the other squares' products, so no thread waits for it.
		var holds bool
		pool.Ranges(m.Columns-row, Tile, func(_, offset, _ int) {
			c.eliminate(m, row, row+offset, band, row)
			if offset == 0 {
				holds = c.factorDiagonal(row)
			}
		})
		if !holds {
			return nil, false
		}
		pool.Ranges(m.Columns-row-Tile, Tile, func(_, offset, _ int) { c.divide(m, row, row+Tile+offset) })
	}
	m.Mirror(pool)
	return c, true
}

// bandHeight rows take all the rows above them in one pass, so that those are seldom read from memory.
const bandHeight = 8 * Tile

func (c *Cholesky) eliminateBand(pool *parallel.Pool, band int) {
	m := c.Upper
	width := min(bandHeight, roundUp(1+(m.Columns-band)/(tasksPerThread*pool.Threads())))
	pool.Ranges(m.Columns-band, width, func(_, first, end int) {
		for above := 0; above < band; above += bandHeight {
			for column := band + first; column < band+end; column += Tile {
				for row := band; row <= column && row < band+bandHeight; row += Tile {
					c.eliminate(m, row, column, above, above+bandHeight)
				}
			}
		}
	})
}

// factorDiagonal factors and inverts a square on the diagonal, from which those above have been taken.
func (c *Cholesky) factorDiagonal(row int) bool {
	square := c.Upper.Square(row, row)
	var u [Tile][Tile]float64
	for row := range Tile {
		for column := row; column < Tile; column++ {
			v := float64(square[row*Tile+column])
			for k := range row {
				v -= u[k][row] * u[k][column]
			}
			switch {
			case column > row:
				u[row][column] = v / u[row][row]
			case v > 0 && v <= math.MaxFloat32:
				u[row][row] = math.Sqrt(v)
			default:
				return false
			}
		}
		for column, v := range u[row] {
			square[row*Tile+column] = float32(v)
		}
	}
	invertSquare(c.inverses.Square(row, 0), square)
	return true
}

// invertSquare inverts an upper triangular square.
func invertSquare(dst, u []float32) {
	var inverse [Tile][Tile]float64
	for row := Tile - 1; row >= 0; row-- {
		out := &inverse[row]
		out[row] = 1
		for k := row + 1; k < Tile; k++ {
			factor := float64(u[row*Tile+k])
			for column := k; column < Tile; column++ {
				out[column] -= factor * inverse[k][column]
			}
		}
		scale := 1 / float64(u[row*Tile+row])
		for column := range out {
			out[column] *= scale
			dst[row*Tile+column] = float32(out[column])
		}
	}
}

// InverseBlock returns the inverse of the size × size block of Uᵀ that starts at first on the diagonal.
func (c *Cholesky) InverseBlock(first, size int) *Matrix {
	inverse := New(size, size)
	for column := 0; column < size; column += Tile {
		Transpose(inverse.Square(column, column), c.inverses.Square(first+column, 0))
		for row := column + Tile; row < size; row += Tile {
			var rest [Tile * Tile]float32
			upper := c.Upper.Panel(first+row, first+column, first+row)
			simd.AddProduct(rest[:], upper, inverse.Panel(column, column, row), -1)
			simd.AddProduct(inverse.Square(row, column), c.inverses.Square(first+row, 0), rest[:], 1)
		}
	}
	return inverse
}

// eliminate, for all rows above, and then divide take one step of forward substitution with Uᵀ, in one panel of b.
func (c *Cholesky) eliminate(b *Matrix, row, column, first, end int) {
	simd.AddProduct(b.Square(row, column), c.Upper.Panel(row, first, end), b.Panel(column, first, end), -1)
}

func (c *Cholesky) divide(b *Matrix, row, column int) {
	square := b.Square(row, column)
	rest := [Tile * Tile]float32(square)
	clear(square)
	simd.AddProduct(square, c.inverses.Square(row, 0), rest[:], 1)
}

// SolveTransposed replaces b with U⁻ᵀb, on the caller's thread.
func (c *Cholesky) SolveTransposed(b *Matrix) {
	for row := 0; row < b.Rows; row += Tile {
		for column := 0; column < b.Columns; column += Tile {
			c.eliminate(b, row, column, 0, row)
			c.divide(b, row, column)
		}
	}
}
