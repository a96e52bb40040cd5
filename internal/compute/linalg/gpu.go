package linalg

import (
	"math"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
)

// pending is the products that a GPU has added up for a matrix.
type pending struct {
	queue *gpu.Queue
	sum   gpu.Panels
}

// Put copies m to panels of its shape.
func (m *Matrix) Put(q *gpu.Queue, to gpu.Panels) { q.Put(to, m.data) }

// Get is the reverse of Put.
func (m *Matrix) Get(q *gpu.Queue, from gpu.Panels) { q.Get(m.data, from) }

// CopyOn returns a copy of m on a GPU.
func (m *Matrix) CopyOn(q *gpu.Queue) gpu.Panels {
	p := q.NewPanels(m.Rows, m.Columns)
	m.Put(q, p)
	return p
}

// Gather is Set for rows that are on the samples' GPU already.
func (s *Samples) Gather(rows gpu.Selection) {
	s.onGPU = s.Queue.Reshape(&s.buffer, roundUp(rows.Count), roundUp(rows.Width))
	s.Queue.GatherPanels(s.onGPU, rows)
}

func (m *Matrix) addOnGPU(left, right *Samples, kind gpu.Sum) {
	if m.pending == nil {
		m.pending = &pending{left.Queue, left.Queue.NewPanels(m.Rows, m.Columns)}
	}
	left.Queue.AddRoundedProduct(m.pending.sum, left.onGPU, right.onGPU, kind)
}

// Settle takes in the products of samples that are on a GPU. Until then m, which may be nil, lacks them.
func (m *Matrix) Settle() {
	if m == nil || m.pending == nil {
		return
	}
	sum := New(m.Rows, m.Columns)
	sum.Get(m.pending.queue, m.pending.sum)
	simd.Add(m.data, sum.data)
	m.pending = nil
}

// factorOnGPU is Factor on a GPU, with as many copies whatever the size.
func (c *Cholesky) factorOnGPU(pool *parallel.Pool, q *gpu.Queue) bool {
	m, size := c.Upper, c.Upper.Rows
	c.Queue, c.OnGPU, c.gpuInverses = q, m.CopyOn(q), q.NewPanels(size, Tile)
	for row := 0; row < size; row += Tile {
		next := row + Tile
		diagonal := c.OnGPU.Part(row, next, row, next)
		inverse := c.gpuInverses.Part(row, next, 0, Tile)
		rest := c.OnGPU.Part(row, next, next, size)
		q.FactorSquare(diagonal, inverse)
		q.AddProduct(rest, inverse, rest, 1, gpu.Replaced)
		q.AddProduct(c.OnGPU.Part(next, size, next, size), rest, rest, -1, gpu.Upper)
	}
	m.Get(q, c.OnGPU)
	for _, v := range m.Diagonal(size) {
		if !(v > 0 && v <= math.MaxFloat32) {
			return false
		}
	}
	c.inverses.Get(q, c.gpuInverses)
	m.Mirror(pool)
	m.Put(q, c.OnGPU)
	return true
}

// SolveOnGPU is SolveTransposed for some columns of b.
func (c *Cholesky) SolveOnGPU(b gpu.Panels, columns int) {
	for row, size := 0, c.Upper.Rows; row < size; row += Tile {
		next := row + Tile
		solved := b.Part(row, next, 0, columns)
		c.Queue.AddProduct(solved, c.gpuInverses.Part(row, next, 0, Tile), solved, 1, gpu.Replaced)
		c.Queue.AddProduct(b.Part(next, size, 0, columns), c.OnGPU.Part(row, next, next, size), solved, -1, gpu.Whole)
	}
}
