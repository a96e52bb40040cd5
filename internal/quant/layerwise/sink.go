package layerwise

import (
	"context"
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// sink is sums over the first token of each chunk. Most heads rest their attention on
// that token, so its keys and values reach every other, and an error there can cost
// more than one in all the rest. After the first blocks its state hardly depends on the
// text. So its mean can be given its full weight, and be mended in full, without the
// risk of fitting noise.
type sink struct {
	inputs, errors []float32
	chunks         int
	weight         float64 // as an ordinary token
}

func (s *sink) add(x, errors []float32, weight float32) {
	if s.chunks == 0 {
		s.inputs, s.errors = make([]float32, len(x)), make([]float32, len(errors))
	}
	simd.Add(s.inputs, x)
	simd.Add(s.errors, errors)
	s.chunks, s.weight = s.chunks+1, s.weight+float64(weight)
}

// addSink adds the mean first token to the sums, with the given weight.
func (r *Run) addSink(s *statistics, weight float64) {
	if aim := r.aim(s); aim > 0 { // the rounding makes up for only this share of what it is shown
		simd.Affine(s.sink.errors, s.sink.errors, 0, 1/aim)
	}
	r.accumulate(s, s.sink.inputs, s.sink.errors, []float32{float32(math.Sqrt(weight)) / float32(s.sink.chunks)})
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
	if r.Sink != Ordinary && feedsSink {
		guess = s.sink.weight * float64(r.length)
	}
	if r.Sink != Gradient {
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
