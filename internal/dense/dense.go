// Package dense is the float32 linear algebra of error feedback: products of the
// form AᵀB and a Cholesky factorization, all on one vector kernel. Results do not
// depend on the thread count. It imports matrix, parallel and simd.
package dense

import (
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/simd"
)

// Tile is the width of a panel, and the side of the squares that products work on.
const Tile = simd.RunWidth

// Matrix lies in panels of Tile columns, each [row][Tile]. Rows and Columns are
// multiples of Tile; what is beyond the size asked for is zero.
type Matrix struct {
	Rows, Columns int
	data          []float32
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
	m.data = matrix.Grow(m.data, (m.Rows+1)*m.Columns)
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

// SetRows makes m a copy of x, which is [rows][columns], with each row times its
// scale. scales may be nil.
func (m *Matrix) SetRows(pool *parallel.Pool, x []float32, columns int, scales []float32) {
	rows := len(x) / columns
	m.Resize(rows, columns)
	pool.Ranges(m.Rows, Tile, func(_, first, end int) {
		for column := 0; column < columns; column += Tile {
			width, square := min(Tile, columns-column), m.Square(first, column)
			if width < Tile || end > rows {
				clear(square)
			}
			for row := first; row < min(end, rows); row++ {
				scale := float32(1)
				if scales != nil {
					scale = scales[row]
				}
				simd.Affine(square[(row-first)*Tile:][:width], x[row*columns+column:], 0, scale)
			}
		}
	})
}

// AddProduct adds aᵀb to m.
func (m *Matrix) AddProduct(pool *parallel.Pool, a, b *Matrix) { m.addProduct(pool, a, b, false) }

// AddGram adds aᵀa to the squares of m on and above its diagonal.
func (m *Matrix) AddGram(pool *parallel.Pool, a *Matrix) { m.addProduct(pool, a, a, true) }

func (m *Matrix) addProduct(pool *parallel.Pool, a, b *Matrix, upper bool) {
	// This much of a stays in the second cache while all of b goes by.
	const band, depth = 4 * Tile, 512
	pool.Ranges(m.Rows, band, func(_, firstRow, endRow int) {
		for first := 0; first < a.Rows; first += depth {
			end := min(a.Rows, first+depth)
			for column := 0; column < m.Columns; column += Tile {
				for row := firstRow; row < endRow && (!upper || row <= column); row += Tile {
					simd.AddProduct(m.Square(row, column), a.Panel(row, first, end), b.Panel(column, first, end), 1)
				}
			}
		}
	})
}

// Transpose writes the transpose of one square to another.
func Transpose(dst, src []float32) {
	from, to := (*[Tile * Tile]float32)(src), (*[Tile * Tile]float32)(dst)
	for row := range Tile {
		for column := range Tile {
			to[column*Tile+row] = from[row*Tile+column]
		}
	}
}

// Mirror copies the squares above the diagonal, transposed, to those below it.
func (m *Matrix) Mirror(pool *parallel.Pool) {
	pool.Ranges(m.Rows, Tile, func(_, row, _ int) {
		for column := row + Tile; column < m.Columns; column += Tile {
			Transpose(m.Square(column, row), m.Square(row, column))
		}
	})
}
