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
		// The diagonal square is factored beside the other squares' products, so no thread waits for it.
		var holds bool
		pool.Ranges(m.Columns-row, Tile, func(_, offset, _ int) {
			c.eliminate(m, row, row+offset)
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

// factorDiagonal factors and inverts a square on the diagonal, from which those above have been taken.
func (c *Cholesky) factorDiagonal(row int) bool {
	if !factorSquare(c.Upper.Square(row, row)) {
		return false
	}
	for i, v := range c.InverseBlock(row, Tile) {
		c.inverses.Square(row, 0)[i] = float32(v)
	}
	return true
}

func factorSquare(square []float32) bool {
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
	return true
}

// InverseBlock returns the inverse of the size × size block of U that starts at
// first on the diagonal, row-major.
func (c *Cholesky) InverseBlock(first, size int) []float64 {
	inverse := make([]float64, size*size)
	for row := size - 1; row >= 0; row-- {
		out := inverse[row*size:][:size]
		out[row] = 1
		for k := row + 1; k < size; k++ {
			factor, later := float64(*c.Upper.At(first+row, first+k)), inverse[k*size:][:size]
			for column := k; column < size; column++ {
				out[column] -= factor * later[column]
			}
		}
		scale := 1 / float64(*c.Upper.At(first+row, first+row))
		for column := row; column < size; column++ {
			out[column] *= scale
		}
	}
	return inverse
}

// eliminate and then divide take one step of forward substitution with Uᵀ, in one panel of b.
func (c *Cholesky) eliminate(b *Matrix, row, column int) {
	simd.AddProduct(b.Square(row, column), c.Upper.Panel(row, 0, row), b.Panel(column, 0, row), -1)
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
			c.eliminate(b, row, column)
			c.divide(b, row, column)
		}
	}
}
