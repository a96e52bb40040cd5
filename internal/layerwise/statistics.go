package layerwise

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/dense"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// statistics are sums over tokens for the matrices that share them. With X the
// inputs, covariance is XᵀX, and at most one of the others is set: see gptq.Problem.
type statistics struct {
	names                        []string
	columns                      int
	weights                      []float32 // of each token in every chunk; nil for all alike
	covariance, shortfall, drift *dense.Matrix
	noise                        inputNoise // only when measuring
}

// scratch is one chunk's buffers.
type scratch struct {
	inputs, errors     dense.Samples
	scales, difference []float32
}

func (r *Run) newStatistics(names []string, weights []float32) *statistics {
	columns := r.original.Source.Tensor(names[0]).Columns()
	return &statistics{names: names, columns: columns, weights: weights, covariance: dense.New(columns, columns)}
}

// add takes in one chunk's inputs, and its errors if s has a place for them.
// factors, if not nil, multiply the tokens' weights.
func (r *Run) add(s *statistics, chunk int, x, errors, factors []float32) {
	b, pool := &r.scratch, r.original.Pool()
	b.scales = matrix.Grow(b.scales, r.length)
	for token := range b.scales {
		weight := float32(1)
		if s.weights != nil {
			weight = s.weights[chunk*r.length+token]
		}
		if factors != nil {
			weight *= factors[token]
		}
		b.scales[token] = float32(math.Sqrt(float64(weight)))
	}
	b.inputs.Set(pool, x, s.columns, b.scales)
	s.covariance.AddGram(pool, &b.inputs)
	if s.shortfall == nil && s.drift == nil {
		return
	}
	b.errors.Set(pool, errors, len(errors)/r.length, b.scales)
	if s.shortfall != nil {
		s.shortfall.AddProduct(pool, &b.inputs, &b.errors)
	} else {
		s.drift.AddProduct(pool, &b.errors, &b.inputs)
	}
}

// subtract sets b to a - b.
func (r *Run) subtract(a, b []float32) {
	r.original.Pool().Ranges(len(b), 1<<14, func(_, first, end int) {
		simd.Affine(b[first:end], b[first:], 0, -1)
		simd.Add(b[first:end], a[first:])
	})
}

// blend adds a share of another calibration's mean squares to the diagonal, brought
// to the same median.
func (s *statistics) blend(importance []float32, share float32) {
	diagonal := make([]float32, s.columns)
	for column := range diagonal {
		diagonal[column] = *s.covariance.At(column, column)
	}
	if typical := quantile(importance, 0.5); typical > 0 {
		scale := share * quantile(diagonal, 0.5) / typical
		for column, v := range importance {
			*s.covariance.At(column, column) += scale * v
		}
	}
}

func quantile(values []float32, share float64) float32 {
	return slices.Sorted(slices.Values(values))[int(share*float64(len(values)-1))]
}
