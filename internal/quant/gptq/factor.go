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

// Factorer makes factors.
type Factorer struct {
	Pool *parallel.Pool
	// Queue, if not nil, takes the large products of Factor and of Round on its GPU.
	Queue *gpu.Queue

	spare map[int][]*linalg.Matrix // by side
}

// Recycle lets a later factor have the memory of one that is no longer used. The system takes a third
// as long to supply that as a large covariance takes to factor.
func (r *Factorer) Recycle(f *Factor) {
	if r.spare == nil {
		r.spare = map[int][]*linalg.Matrix{}
	}
	side := len(f.columns)
	r.spare[side], f.cholesky = append(r.spare[side], f.cholesky.Upper), nil
}

func (r *Factorer) square(side int) *linalg.Matrix {
	spare := r.spare[side]
	if len(spare) == 0 {
		return linalg.New(side, side)
	}
	r.spare[side] = spare[:len(spare)-1]
	return spare[len(spare)-1]
}

// Factor damps and factors a covariance, which is whole (not only its upper half),
// for blocks whose columns stay together in the given runs.
func (r *Factorer) Factor(covariance *linalg.Matrix, damping Damping, runs []int) (*Factor, error) {
	pool, q, columns := r.Pool, r.Queue, len(damping.values)
	diagonal := covariance.Diagonal(columns)
	if !(simd.Magnitude(diagonal) <= math.MaxFloat32) {
		return nil, errors.New("its inputs overflow or are not numbers")
	}
	f := &Factor{size: runs[0], columns: order(diagonal, runs)}
	ordered := r.square(columns)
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
		out, columns := ordered.Panel(first, 0, end), f.columns[first:end]
		var sources [linalg.Tile][]float32
		for lane, column := range columns {
			sources[lane] = covariance.Panel(column&^(linalg.Tile-1), 0, covariance.Rows)[column%linalg.Tile:]
		}
		reach := max(damping.block, f.size) // past which no damping lies
		for position, row := range f.columns[:end] {
			run := (*[linalg.Tile]float32)(out[position*linalg.Tile:])
			for lane := range run {
				run[lane] = sources[lane][row*linalg.Tile]
			}
			if row/reach == columns[0]/reach {
				for lane, column := range columns {
					run[lane] += damping.at(row, column)
				}
			}
		}
	})
}

func (f *Factor) factorBlock(first int) blockFactor {
	size := f.size
	b := blockFactor{inverse: f.cholesky.InverseBlock(first, size), metric: quantblock.Metric{
		Columns: make([]int, size), Weights: make([]float32, size), Spread: make([]float32, size*size),
	}}
	for place := range size {
		position := size - 1 - place
		pivot := float64(*b.inverse.At(position, position))
		b.metric.Columns[place], b.metric.Weights[place] = f.columns[first+position]%size, float32(1/(pivot*pivot))
		spread := b.metric.Spread[place*size:][:size]
		for later := 0; later <= position; later += linalg.Tile {
			simd.Affine(spread[later:][:linalg.Tile], b.inverse.Panel(later, position, position+1), 0, float32(1/pivot))
		}
		slices.Reverse(spread)
	}
	largest := slices.Max(b.metric.Weights)
	for place, w := range b.metric.Weights {
		b.metric.Weights[place] = max(w/largest, 1e-12)
	}
	return b
}
