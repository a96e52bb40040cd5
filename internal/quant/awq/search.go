package awq

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/source"
)

const (
	sampledRows = 64
	// maxScale bounds a scale and its inverse. Mean squares say too little of a
	// channel that is huge for one token to trust them further.
	maxScale = 16
)

// A candidate scale is (input size ^ a) / (weight size ^ b), for each channel.
var exponents = [][2]float64{{0, 0}, {0.2, 0}, {0.35, 0}, {0.5, 0}, {0.2, 0.5}, {0.35, 0.5}, {0.5, 0.5}, {0.7, 0.5}}

// sample is some rows of a matrix, which stand for share times as many.
type sample struct {
	name   string
	typ    gguf.Type
	values []float32
	share  float64
}

// search returns the candidate scales under which the site's outputs lose least.
func search(pool *parallel.Pool, view *source.Model, s site, o Options) ([]float32, error) {
	inputs := o.Importance[s.Matrices[0]]
	weights := make([]float32, len(inputs))
	var samples []sample
	for _, name := range s.Matrices {
		t := view.Tensor(name)
		rows := min(sampledRows, t.Rows())
		values := make([]float32, rows*len(inputs))
		for i, row := range source.SampleRows(t.Rows(), rows) {
			if err := t.Floats(row, 1, values[i*len(inputs):], nil); err != nil {
				return nil, err
			}
			simd.AddSquares(weights, values[i*len(inputs):])
		}
		samples = append(samples, sample{name, o.Types[name], values, float64(t.Rows()) / float64(rows)})
	}

	inputSizes, weightSizes := s.logSizes(inputs), s.logSizes(weights)
	candidates := make([][]float32, len(exponents))
	losses := make([]float64, len(exponents))
	failures := make([]error, len(exponents))
	pool.Run(len(exponents), func(_, i int) {
		for column := range inputs {
			scale := math.Exp(exponents[i][0]*inputSizes[column] - exponents[i][1]*weightSizes[column])
			candidates[i] = append(candidates[i], float32(min(max(scale, 1.0/maxScale), maxScale)))
		}
		for _, matrix := range samples {
			loss, err := matrix.loss(candidates[i], scaledSquares(inputs, candidates[i]))
			losses[i], failures[i] = losses[i]+loss, cmp.Or(failures[i], err)
		}
	})
	return candidates[max(0, slices.Index(losses, slices.Min(losses)))], cmp.Or(failures...)
}

// tamed returns scales that shrink only the inputs that stand out, since those set the
// step at which a runtime rounds all others in their block.
func (s site) tamed(squares []float32) (scales []float32) {
	const (
		ordinary, power = 2, 0.3 // an input is left alone up to this many times the median
		most            = 16     // times the median, where the limit on scales allows
	)
	for _, logSize := range s.logSizes(squares) {
		size := math.Exp(logSize)
		scales = append(scales, float32(min(max(1, math.Pow(size/ordinary, power), size/most), maxScale/2)))
	}
	return scales
}

// logSizes returns the logarithm of each column's root mean square over the median's.
// Columns that one output feeds count as one.
func (s site) logSizes(squares []float32) []float64 {
	shared := make([]float64, len(squares))
	for column, v := range squares {
		shared[s.Output(column)] += float64(v)
	}
	sizes := make([]float64, len(squares))
	for column := range sizes {
		sizes[column] = math.Log(min(shared[s.Output(column)], math.MaxFloat32)+1e-30) / 2
	}
	median := slices.Sorted(slices.Values(sizes))[len(sizes)/2]
	for column := range sizes {
		sizes[column] -= median
	}
	return sizes
}

// loss returns the squared error of the matrix's outputs, from rounding its scaled
// weights and from the kernels' rounding of its inputs, whose mean squares are given.
func (m sample) loss(scales, inputs []float32) (float64, error) {
	if quantblock.IsFloat(m.typ) {
		return 0, nil
	}
	columns := len(scales)
	scaled := slices.Clone(m.values)
	rounded := make([]float32, len(m.values))
	data := make([]byte, m.typ.RowBytes(len(m.values)))
	for row := range slices.Chunk(scaled, columns) {
		simd.Multiply(row, scales)
	}
	err := quantblock.Encode(m.typ, scaled, columns, inputs, data)
	if err == nil {
		err = quantblock.Decode(m.typ, data, rounded)
	}
	if err != nil {
		return 0, fmt.Errorf("tensor %q: %w", m.name, err)
	}
	simd.Affine(rounded, rounded, 0, -1)
	simd.Add(rounded, scaled)
	errors, energy := make([]float32, columns), make([]float32, columns)
	for first := 0; first < len(scaled); first += columns {
		simd.AddSquares(errors, rounded[first:])
		simd.AddSquares(energy, scaled[first:])
	}

	loss, size := float64(simd.Dot(errors, inputs)), m.typ.BlockSize()
	for first := 0; first < columns; first += size {
		// A block's largest input is its largest channel's, or about three typical ones.
		part := inputs[first : first+size]
		largest := float64(slices.Max(part)) + 9*float64(simd.Sum(part))/float64(size)
		loss += largest / (127 * 127 * 12) * float64(simd.Sum(energy[first:first+size]))
	}
	return loss * m.share, nil
}
