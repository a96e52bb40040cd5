package gptq

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/simd"
)

// The usual damping is medianShare times the median diagonal, and shrinkage × columns / tokens
// times each entry: the fewer tokens a column has, the more of it is noise.
const (
	medianShare = 0.1
	shrinkage   = 2
)

// Damping is what to add to a covariance, so that the feedback does not trust directions that the
// text barely showed. It is diagonal in the basis of the model's own channels, whose sizes a short text
// does show. After a Walsh-Hadamard rotation, its entry in row i and column j depends only on
// their block and on i XOR j.
type Damping struct {
	block  int       // of the rotation, or 1
	values []float32 // the first row of each block
}

// UsualDamping is NewDamping for a covariance that has the noise of some number of tokens.
func UsualDamping(covariance *linalg.Matrix, columns, block int, tokens float64) Damping {
	return NewDamping(covariance, columns, block, medianShare, shrinkage*float32(float64(columns)/tokens))
}

// NewDamping gives each channel median times the channels' median variance (the mean would not do:
// a few huge channels set it), and own times its own, which shrinks all correlations.
// The inputs were rotated in blocks of the given size, which is 1 if they were not.
// It reads only the covariance's upper half.
func NewDamping(covariance *linalg.Matrix, columns, block int, median, own float32) Damping {
	d := Damping{block, make([]float32, columns)}
	for column := range columns {
		first := column / block * block
		for row := first; row < column; row++ {
			d.values[first+(row^column)] += 2 * *covariance.At(row, column)
		}
		d.values[first] += *covariance.At(column, column)
	}
	d.changeBasis()

	// Dead channels do not count, and with nothing else all columns are weighted alike.
	sorted, floor := slices.Sorted(slices.Values(d.values)), float32(1)
	if live := slices.IndexFunc(sorted, func(v float32) bool { return v > 0x1p-100 }); live >= 0 {
		floor = median * sorted[(live+len(sorted))/2]
	}
	for channel, variance := range d.values {
		d.values[channel] = floor + own*max(variance, 0)
	}
	d.changeBasis()
	return d
}

// changeBasis takes a diagonal to the first rows of its rotated blocks. It also takes a rotated matrix's
// sums over each i XOR j to the diagonal that the matrix had before.
func (d Damping) changeBasis() {
	simd.Hadamard(d.values, d.block)
	simd.Affine(d.values, d.values, 0, float32(1/math.Sqrt(float64(d.block))))
}

// Times returns a multiple of the damping.
func (d Damping) Times(factor float32) Damping {
	values := make([]float32, len(d.values))
	simd.Affine(values, d.values, 0, factor)
	return Damping{d.block, values}
}

func (d Damping) at(row, column int) float32 {
	if row^column >= d.block {
		return 0
	}
	return d.values[row&^(d.block-1)+(row^column)]
}
