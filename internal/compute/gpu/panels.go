package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// side is the width of a panel, of which all of a Panels' sizes are multiples.
const side = 32

// Panels is a float matrix that lies as a linalg.Matrix does, or a part of one.
type Panels struct {
	memory                Memory
	rows, columns, stride int
}

// NewPanels returns a matrix of zeros.
func (q *Queue) NewPanels(rows, columns int) Panels {
	return panelsAt(q.Zeros(4*(rows+1)*columns), rows, columns)
}

// Reshape returns a matrix in a buffer, whose contents are undefined.
func (q *Queue) Reshape(b *Buffer, rows, columns int) Panels {
	return panelsAt(q.Grow(b, (rows+1)*columns), rows, columns)
}

func panelsAt(m Memory, rows, columns int) Panels { return Panels{m, rows, columns, (rows + 1) * side} }

// Part returns the rows from first to end, of the columns from left to right.
func (p Panels) Part(first, end, left, right int) Panels {
	return Panels{p.memory.Plus(left/side*p.stride + first*side), end - first, right - left, p.stride}
}

func (p Panels) asRows() Rows { return Rows{Memory: p.memory, Stride: p.stride} }

// staged returns p if it lies as a whole matrix does, and otherwise room for one that does.
func (q *Queue) staged(p Panels) Panels {
	if p.stride == (p.rows+1)*side {
		return p
	}
	return q.Reshape(&q.staging, p.rows, p.columns)
}

// Put sets p from the data of a linalg.Matrix of its shape.
func (q *Queue) Put(p Panels, data []float32) {
	whole := q.staged(p)
	Upload(q, whole.memory, data)
	if whole != p {
		q.Copy(p.asRows(), whole.asRows(), p.columns/side, p.rows*side)
	}
}

// Get is the reverse of Put.
func (q *Queue) Get(data []float32, p Panels) {
	whole := q.staged(p)
	if whole != p {
		q.Copy(whole.asRows(), p.asRows(), p.columns/side, p.rows*side)
	}
	Download(q, data, whole.memory)
}

// Sum says what AddProduct does to its sum.
type Sum int

// The kinds of sum.
const (
	Whole Sum = iota
	Upper     // only the squares on and above the diagonal
	// Replaced drops what it held. Then it may be the right matrix, if that is one square high.
	Replaced
)

// AddProduct adds factor × leftᵀ right to sum.
func (q *Queue) AddProduct(sum, left, right Panels, factor float32, kind Sum) {
	q.addProduct("add_product", sum, left, right, factor, kind)
}

// AddRoundedProduct adds leftᵀ right to sum, with their values rounded to bfloat16.
func (q *Queue) AddRoundedProduct(sum, left, right Panels, kind Sum) {
	q.addProduct("add_rounded_product", sum, left, right, 1, kind)
}

func (q *Queue) addProduct(name string, sum, left, right Panels, factor float32, kind Sum) {
	const warps = 4
	type argument struct {
		start  cuda.Address
		stride int64
	}
	of := func(p Panels) argument { return argument{p.memory.at, int64(p.stride)} }
	shape := grid(sum.columns/side, ceilDivide(sum.rows/side, warps), 1, warps*lanes, 0)
	launch(q, kernel{"dense", name}, shape, struct {
		sum, left, right                  argument
		depth, rowSquares, upper, replace int32
		factor, _                         float32
	}{
		of(sum), of(left), of(right),
		int32(left.rows), int32(sum.rows / side), flag(kind == Upper), flag(kind == Replaced), factor, 0,
	})
}

// FactorSquare replaces one square with its upper Cholesky factor, and writes the inverse of that to another.
// If the square is not positive definite, the factor's diagonal ends in NaN.
func (q *Queue) FactorSquare(square, inverse Panels) {
	shape := grid(1, 1, 1, lanes, 4*side*side)
	launch(q, kernel{"dense", "factor_square"}, shape, struct{ square, inverse cuda.Address }{
		square.memory.at, inverse.memory.at,
	})
}
