package layerwise

import (
	"math"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/quant/gptq"
)

// importanceShare is how much another calibration counts, beside the full covariance of ours.
const importanceShare = 0.05

const floatsPerTask = 1 << 14

// statistics are sums over tokens for the matrices that share them. With X the
// inputs, covariance is XᵀX, and at most one of the others is set: see gptq.Problem.
type statistics struct {
	names                        []string
	columns, tokens              int
	covariance, shortfall, drift *linalg.Matrix
	weight                       float64 // of all tokens
	sink                         sink
	held                         heldOut
	damping                      gptq.Damping // that a matrix's search starts from; set by finish
}

// scratch is one chunk's buffers.
type scratch struct {
	inputs, errors     linalg.Samples
	scales, difference []float32
}

func (r *Run) newStatistics(names []string) *statistics {
	runtime.GC() // or the last sums would pile up to the size of all the activations
	columns := r.original.Source.Tensor(names[0]).Columns()
	return &statistics{names: names, columns: columns, covariance: linalg.New(columns, columns)}
}

// take is add for a chunk that is fitted to, and holds any other out.
func (r *Run) take(s *statistics, chunk int, x, errors, weights []float32) {
	if chunk < r.fitted {
		r.add(s, x, errors, weights)
		return
	}
	scales := slices.Repeat([]float32{1}, r.length)
	for token, weight := range weights {
		scales[token] = float32(math.Sqrt(float64(weight)))
	}
	if s.held.tokens == 0 {
		tokens := (len(r.Chunks)-r.fitted)*r.length + 1 // with the mean first token
		s.held.x = matmul.Grow(nil, tokens*s.columns)[:0]
		s.held.errors = matmul.Grow(nil, tokens*len(errors)/r.length)[:0]
	}
	s.held.add(r.original.Pool(), x, errors, scales)
}

// add takes in one chunk's inputs, and its errors if s has a place for them.
// weights has one for each token, or is nil for all alike.
func (r *Run) add(s *statistics, x, errors, weights []float32) {
	b := &r.scratch
	b.scales = matmul.Grow(b.scales, r.length)
	for token := range b.scales {
		weight := 1.0
		if weights != nil {
			weight = float64(weights[token])
		}
		b.scales[token], s.weight = float32(math.Sqrt(weight)), s.weight+weight
	}
	s.tokens += r.length
	s.sink.add(x[:s.columns], errors[:len(errors)/r.length], b.scales[0]*b.scales[0])
	r.accumulate(s, x, errors, b.scales)
}

// accumulate adds to the sums some tokens, each times its scale.
func (r *Run) accumulate(s *statistics, x, errors, scales []float32) {
	b, pool := &r.scratch, r.original.Pool()
	b.inputs.Set(pool, x, s.columns, scales)
	if s.shortfall != nil || s.drift != nil {
		b.errors.Set(pool, errors, len(errors)/len(scales), scales)
	}
	s.addProducts(pool, &b.inputs, &b.errors)
}

// addProducts reads errors only if s has a place for them.
func (s *statistics) addProducts(pool *parallel.Pool, inputs, errors *linalg.Samples) {
	s.covariance.AddGram(pool, inputs)
	if s.shortfall != nil {
		s.shortfall.AddProduct(pool, inputs, errors)
	} else if s.drift != nil {
		s.drift.AddProduct(pool, errors, inputs)
	}
}

// settle must come between adding to the sums and reading them.
func (s *statistics) settle() {
	s.covariance.Settle()
	s.shortfall.Settle()
	s.drift.Settle()
}

// finish makes the sums ready to factor. The damping is for the noise in the sums of
// ordinary tokens, so it is fixed before the sink goes in.
func (r *Run) finish(s *statistics, sinkWeight float64) {
	s.settle()
	if importance := r.Importance[s.names[0]]; importance != nil {
		s.blend(importance, importanceShare)
	}
	r.damp(s, float64(s.tokens), sinkWeight)
}

// damp ends the sums. They have as much noise as those of some number of tokens.
func (r *Run) damp(s *statistics, tokens, sinkWeight float64) {
	block := 1
	if rotation := r.original.Spec.Rotation; rotation != nil && slices.Contains(rotation.Tensors, s.names[0]) {
		block = rotation.Block
	}
	s.damping = gptq.UsualDamping(s.covariance, s.columns, block, tokens)
	r.addSink(s, sinkWeight)
	s.covariance.Mirror(r.original.Pool())
}

// subtract sets b to a - b.
func (r *Run) subtract(a, b []float32) { r.difference(b, a, b) }

// difference returns a - b, in dst if that has room. dst may be b.
func (r *Run) difference(dst, a, b []float32) []float32 {
	dst = matmul.Grow(dst, len(b))
	r.original.Pool().Ranges(len(b), floatsPerTask, func(_, first, end int) {
		simd.Affine(dst[first:end], b[first:], 0, -1)
		simd.Add(dst[first:end], a[first:])
	})
	return dst
}

// duplicate returns a copy of x, in dst if that has room.
func (r *Run) duplicate(dst, x []float32) []float32 {
	dst = matmul.Grow(dst, len(x))
	parallel.Copy(r.original.Pool(), dst, x)
	return dst
}

// blend adds a share of another calibration's mean squares to the diagonal, brought
// to the same median.
func (s *statistics) blend(importance []float32, share float32) {
	if typical := quantile(importance, 0.5); typical > 0 {
		scale := share * quantile(s.covariance.Diagonal(s.columns), 0.5) / typical
		for column, v := range importance {
			*s.covariance.At(column, column) += scale * v
		}
	}
}

func quantile(values []float32, share float64) float32 {
	return slices.Sorted(slices.Values(values))[int(share*float64(len(values)-1))]
}
