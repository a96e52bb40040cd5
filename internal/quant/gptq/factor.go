// Package gptq is GPTQ (Frantar et al. 2022). It rounds a matrix with error feedback under the
// Hessian H, which is the full covariance of its inputs, inside the real blocks of any format.
//
// With H = UᵀU, the loss of an error E is |E Uᵀ|². The last column's share of that
// depends on no other, so columns are rounded from the last to the first, and
// neither H nor U is ever inverted whole.
package gptq

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Factor is a covariance, ordered for one block layout and factored.
type Factor struct {
	size     int   // of a block
	columns  []int // the matrix's column at each position
	cholesky *linalg.Cholesky
	blocks   []blockFactor // by position
}

type blockFactor struct {
	metric  quantblock.Metric
	inverse *linalg.Matrix // of the block's part of Uᵀ
}

// NewFactor damps and factors a covariance, which is whole (not only its upper half),
// for blocks whose columns stay together in the given runs. With a queue, which may be nil, the large
// products of this and of Round are taken on its GPU.
func NewFactor(
	pool *parallel.Pool, q *gpu.Queue, covariance *linalg.Matrix, damping Damping, runs []int,
) (*Factor, error) {
	columns := len(damping.values)
	diagonal := covariance.Diagonal(columns)
	if !(simd.Magnitude(diagonal) <= math.MaxFloat32) {
		return nil, errors.New("its inputs overflow or are not numbers")
	}
	f := &Factor{size: runs[0], columns: order(diagonal, runs)}
	ordered := linalg.New(columns, columns)
	// Some damping of each channel's own is needed anyway, to outweigh the rounding
	// errors in the sums of huge ones. More is taken until the factorization holds.
	for own, holds := float32(1e-4), false; !holds; own *= 10 {
		if own > 1e3 {
			return nil, errors.New("the covariance of its inputs cannot be factored")
		}
		f.gather(pool, ordered, covariance, damping)
		for position, column := range f.columns {
			*ordered.At(position, position) += own * diagonal[column]
		}
		f.cholesky, holds = linalg.Factor(pool, q, ordered)
		if err := q.Err(); err != nil {
			return nil, err
		}
	}
	f.blocks = make([]blockFactor, columns/f.size)
	pool.Run(len(f.blocks), func(_, index int) { f.blocks[index] = f.factorBlock(index * f.size) })
	return f, nil
}

// order returns the columns by position: the reverse of the rounding order, in which
// runs go by falling diagonal at each level. What is rounded first is mended best.
func order(diagonal []float32, runs []int) []int {
	firsts, span := []int{0}, len(diagonal)
	for _, length := range runs {
		totals := make([]float64, len(diagonal)/length)
		for column, v := range diagonal {
			totals[column/length] += float64(v)
		}
		var inner []int
		for _, outer := range firsts {
			for first := outer; first < outer+span; first += length {
				inner = append(inner, first)
			}
			slices.SortStableFunc(inner[len(inner)-span/length:], func(a, b int) int {
				return cmp.Compare(totals[b/length], totals[a/length])
			})
		}
		firsts, span = inner, length
	}
	var columns []int
	for _, first := range firsts {
		for column := range span {
			columns = append(columns, first+column)
		}
	}
	slices.Reverse(columns)
	return columns
}

// gather fills the upper squares of ordered with the damped covariance. A square's rows and columns
// each come from one block, so it reads from few panels.
func (f *Factor) gather(pool *parallel.Pool, ordered, covariance *linalg.Matrix, damping Damping) {
	pool.Ranges(len(f.columns), linalg.Tile, func(_, first, end int) {
		out := ordered.Panel(first, 0, end)
		for position, row := range f.columns[:end] {
			for lane, column := range f.columns[first:end] {
				out[position*linalg.Tile+lane] = *covariance.At(row, column) + damping.at(row, column)
			}
		}
	})
}

func (f *Factor) factorBlock(first int) blockFactor {
	size := f.size
	inverse := f.cholesky.InverseBlock(first, size) // upper triangular
	b := blockFactor{inverse: linalg.New(size, size), metric: quantblock.Metric{
		Columns: make([]int, size), Weights: make([]float32, size), Spread: make([]float32, size*size),
	}}
	for place := range size {
		position := size - 1 - place
		pivot := inverse[position*size+position]
		b.metric.Columns[place], b.metric.Weights[place] = f.columns[first+position]%size, float32(1/(pivot*pivot))
		for later := range position + 1 {
			*b.inverse.At(position, later) = float32(inverse[later*size+position])
			b.metric.Spread[place*size+size-1-later] = float32(inverse[later*size+position] / pivot)
		}
	}
	largest := slices.Max(b.metric.Weights)
	for place, w := range b.metric.Weights {
		b.metric.Weights[place] = max(w/largest, 1e-12)
	}
	return b
}
