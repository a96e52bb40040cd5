package layerwise

import (
	"context"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// sink is sums over the first token of each chunk. Most heads rest their attention on
// that token, so its keys and values reach every other, and an error there can cost
// more than one in all the rest. After the first blocks its state hardly depends on the
// text. So its mean can be given its full weight, and be mended in full, without the
// risk of fitting noise.
type sink struct {
	// inputs and errors are sums. Run.addSink makes them means, times the root of their weight.
	inputs, errors []float32
	errorSquares   float64
	chunks         int
	weight         float64 // as an ordinary token
	counts         bool    // set by Run.addSink
}

func (s *sink) add(x, errors []float32, weight float32) {
	if s.chunks == 0 {
		s.inputs, s.errors = make([]float32, len(x)), make([]float32, len(errors))
	}
	simd.Add(s.inputs, x)
	simd.Add(s.errors, errors)
	s.errorSquares += float64(simd.Dot(errors, errors))
	s.chunks, s.weight = s.chunks+1, s.weight+float64(weight)
}

// addSink adds the mean first token to the covariance, with the given weight. Of its mean error,
// it keeps the share that stands out from the spread between chunks (James and Stein's estimate).
func (r *Run) addSink(s *statistics, weight float64) {
	k := &s.sink
	if !(weight > 0) || k.chunks == 0 {
		return
	}
	k.counts = true
	scale, count := math.Sqrt(weight)/float64(k.chunks), float64(k.chunks)
	square := float64(simd.Dot(k.errors, k.errors))
	var share float64
	if square > 0 && k.chunks > 1 {
		share = max(0, count*(square-k.errorSquares)/(count-1)/square)
	}
	simd.Affine(k.inputs, k.inputs, 0, float32(scale))
	simd.Affine(k.errors, k.errors, 0, float32(scale*min(share, 1)))
	b := &r.scratch.inputs
	b.Set(r.original.Pool(), k.inputs, s.columns, []float32{1})
	s.covariance.AddGram(r.original.Pool(), b)
	s.covariance.Settle()
}

// feedsSinkToken reports whether a site makes the first token's keys and values, or its huge activations.
func feedsSinkToken(b *graph.Block, site *graph.Site) bool {
	return site.MakesKeys(b) || site.ReadsActivations()
}

// finishSite is finish for a block's site, with the weight that its first token should have.
func (r *Run) finishSite(ctx context.Context, s *statistics, feedsSink bool) error {
	weight, err := r.sinkWeight(ctx, s, feedsSink)
	if err == nil {
		r.finish(s, weight)
	}
	return err
}

// sinkWeight returns the weight of a site's mean first token.
func (r *Run) sinkWeight(ctx context.Context, s *statistics, feedsSink bool) (float64, error) {
	var guess float64
	if r.original.Spec.Encoder { // its first token takes in the whole text
		return 0, nil
	}
	if feedsSink {
		guess = s.sink.weight * float64(r.length)
	}
	if !r.Gradients {
		return guess, nil
	}
	found, err := r.loadSensitivities(ctx)
	if err != nil {
		return 0, err
	}
	var first, rest float64
	for _, name := range s.names {
		sizes, err := r.rowSquares(name)
		if err != nil {
			return 0, err
		}
		first, rest = first+dot(found[name+firstRows], sizes), rest+dot(found[name+otherRows], sizes)
	}
	if !(rest > 0) {
		return guess, nil
	}
	return max(guess, s.weight*first/rest), nil
}

// rowSquares returns the squared norm of each row of a matrix, to which the squares of
// its rounding errors are about proportional.
func (r *Run) rowSquares(name string) ([]float32, error) {
	t := r.original.Source.Tensor(name)
	squares, row := make([]float32, t.Rows()), make([]float32, t.Columns())
	var scratch []byte
	for i := range squares {
		if err := t.Floats(i, 1, row, &scratch); err != nil {
			return nil, err
		}
		squares[i] = simd.Dot(row, row)
	}
	return squares, nil
}

func dot(a, b []float32) (sum float64) {
	for i, v := range a {
		sum += float64(v) * float64(b[i])
	}
	return sum
}

// firstTokenRatio returns how many times an ordinary token's squared gradient that of a chunk's first is,
// at the outputs of some experts. It is 0 without gradients.
func (r *Run) firstTokenRatio(ctx context.Context, names []string) (float64, error) {
	if !r.Gradients || r.original.Spec.Encoder {
		return 0, nil
	}
	found, err := r.loadSensitivities(ctx)
	var first, rest float64
	for _, name := range names {
		for chunk := range slices.Chunk(found[name], r.length) {
			first, rest = first+float64(chunk[0]), rest+float64(simd.Sum(chunk[1:]))
		}
	}
	if !(rest > 0) {
		return 0, err
	}
	return first / rest * float64(r.length-1), err
}
