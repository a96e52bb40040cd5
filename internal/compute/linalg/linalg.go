// Package linalg is the float32 linear algebra of error feedback (GPTQ): products of the form AᵀB,
// such as the Hessian, and a Cholesky factorization, all on one vector kernel. Results
// do not depend on the thread count.
package linalg

import (
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Tile is the width of a panel, and the side of the squares that products work on.
const Tile = simd.RunWidth

// Matrix lies in panels of Tile columns, each [row][Tile]. Rows and Columns are
// multiples of Tile; what is beyond the size asked for is zero.
type Matrix struct {
	Rows, Columns int
	data          []float32
	pending       *pending // or nil
}

func roundUp(n int) int { return (n + Tile - 1) &^ (Tile - 1) }

// New returns a matrix of zeros.
func New(rows, columns int) *Matrix {
	m := &Matrix{}
	m.Resize(rows, columns)
	return m
}

// Resize changes the shape, and reuses the memory without clearing it if it can.
func (m *Matrix) Resize(rows, columns int) {
	m.Rows, m.Columns = roundUp(rows), roundUp(columns)
	// Panels a power of two apart would all fall into the same cache sets.
	m.data = matmul.Grow(m.data, (m.Rows+1)*m.Columns)
}

// Clear sets every entry to zero.
func (m *Matrix) Clear() { clear(m.data) }

// Panel returns rows first to end of the panel that starts at column.
func (m *Matrix) Panel(column, first, end int) []float32 {
	return m.data[column*(m.Rows+1):][first*Tile : end*Tile]
}

// Square returns the Tile × Tile entries from row and column on.
func (m *Matrix) Square(row, column int) []float32 { return m.Panel(column, row, row+Tile) }

// At returns the place of one entry.
func (m *Matrix) At(row, column int) *float32 {
	return &m.data[column&^(Tile-1)*(m.Rows+1)+row*Tile+column&(Tile-1)]
}

// Diagonal returns the first count entries of the diagonal.
func (m *Matrix) Diagonal(count int) []float32 {
	diagonal := make([]float32, count)
	for i := range diagonal {
		diagonal[i] = *m.At(i, i)
	}
	return diagonal
}

// Transpose writes the transpose of one square to another.
func Transpose(dst, src []float32) { TransposeRows(dst, src, Tile, Tile) }

// TransposeRows writes the first columns of Tile rows, which lie stride floats apart, as the rows of a panel.
// The number of columns is a multiple of 8.
func TransposeRows(panel, rows []float32, columns, stride int) {
	simd.TransposeWords(simd.AsBytes(panel), simd.AsBytes(rows), columns, 4*stride, 0)
}

// Mirror copies the squares above the diagonal, transposed, to those below it.
func (m *Matrix) Mirror(pool *parallel.Pool) {
	pool.Ranges(m.Rows, Tile, func(_, row, _ int) {
		for column := row + Tile; column < m.Columns; column += Tile {
			Transpose(m.Square(column, row), m.Square(row, column))
		}
	})
}

// AddScaled adds a multiple of a matrix of the same shape.
func (m *Matrix) AddScaled(other *Matrix, factor float32) {
	var scaled [Tile * Tile]float32
	for column := 0; column < m.Columns; column += Tile {
		for row := 0; row < m.Rows; row += Tile {
			simd.Affine(scaled[:], other.Square(row, column), 0, factor)
			simd.Add(m.Square(row, column), scaled[:])
		}
	}
}
