package layerwise

import (
	"context"
	"maps"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// survey is what one backward pass through the original tells, by name. A matrix
// has the squared norm of the loss gradient at its output, for each token of every
// chunk; so has the embedding. The other entries are the head's.
type survey map[string][]float32

const (
	headWeights    = "head.weights"    // 1 - Σp² for each token
	headCovariance = "head.covariance" // of its inputs under those weights, row-major, on and above the diagonal
	headNoise      = "head.noise"      // the inputNoise of its inputs
)

// surveyed returns the survey, and makes it if it is not saved.
func (r *Run) surveyed(ctx context.Context) (survey, error) {
	if r.survey != nil {
		return r.survey, nil
	}
	var err error
	r.survey, err = r.journal.floats("survey", func() (map[string][]float32, error) { return r.backward(ctx) })
	return r.survey, err
}

func (r *Run) backward(ctx context.Context) (survey, error) {
	found, head := survey{}, r.newStatistics([]string{r.original.HeadName()}, nil)
	found[headNoise] = newInputNoise(r.width)
	done, steps := int64(0), int64(2*r.original.Spec.Layers*len(r.Chunks))
	o := engine.BackwardOptions{Fast: true, Step: func() error {
		done++
		r.Progress.Steps("weighing tokens", done, steps)
		return nil
	}}
	for chunks := range slices.Chunk(r.Chunks, engine.SweepChunks(r.length)) {
		results, err := r.original.Backward(ctx, chunks, o)
		if err != nil {
			return nil, err
		}
		for _, result := range results {
			for name, squares := range result.Outputs {
				found[name] = append(found[name], squares...)
			}
			found[model.Embedding] = append(found[model.Embedding], result.Embedding...)
			found[headWeights] = append(found[headWeights], result.Head...)
			r.add(head, 0, result.States, nil, result.Head)
			inputNoise(found[headNoise]).add(result.States, result.Head)
		}
		o.FirstChunk += len(chunks)
	}
	covariance := make([]float32, r.width*r.width)
	for i := range covariance {
		covariance[i] = *head.covariance.At(i/r.width, i%r.width)
	}
	found[headCovariance] = covariance
	return found, nil
}

// tokenWeights returns the weight of each token for matrices that share an input,
// or nil if the recipe uses no gradients.
func (r *Run) tokenWeights(ctx context.Context, names []string) ([]float32, error) {
	if r.Weighting != Gradient {
		return nil, nil
	}
	found, err := r.surveyed(ctx)
	if err != nil {
		return nil, err
	}
	if names[0] == model.Output {
		return found[headWeights], nil
	}
	// The squared norm is the true weight, but a few tokens would then be all the text.
	weights := make([]float32, len(found[headWeights]))
	for _, name := range names {
		simd.Add(weights, found[name])
	}
	limit := quantile(weights, 0.999)
	if !(limit > 0 && limit <= math.MaxFloat32) {
		return nil, nil
	}
	for token, square := range weights {
		weights[token] = float32(math.Sqrt(float64(min(square/limit, 1))))
	}
	return weights, nil
}

// endStatistics returns the covariance under which the embedding's or the head's
// loss is twice the KL divergence that it causes, summed over the tokens.
func (r *Run) endStatistics(found survey, name string) *statistics {
	s := r.newStatistics([]string{name}, nil)
	if name == r.original.HeadName() {
		s.noise = found[headNoise]
		for i, v := range found[headCovariance] {
			*s.covariance.At(i/r.width, i%r.width) = v
		}
	}
	if name == model.Embedding { // its error meets a gradient that may point anywhere
		energy := simd.Sum(found[model.Embedding]) / float32(r.width)
		for column := range r.width {
			*s.covariance.At(column, column) += energy
		}
	}
	return s
}

// tiedStatistics returns the covariance for an embedding that is also the head.
func (r *Run) tiedStatistics(ctx context.Context) (*statistics, error) {
	if r.Weighting == Gradient {
		found, err := r.surveyed(ctx)
		if err != nil {
			return nil, err
		}
		return r.endStatistics(found, model.Embedding), nil
	}
	// Without gradients, a quarter of the text gives the head's side, and a share of
	// the typical diagonal stands in for the embedding's.
	s := r.newStatistics([]string{model.Embedding}, nil)
	sample := r.Chunks[:(len(r.Chunks)+3)/4]
	done, steps := int64(0), int64(r.original.Spec.Layers*len(sample))
	for chunks := range slices.Chunk(sample, engine.SweepChunks(r.length)) {
		states, err := r.original.Sweep(ctx, chunks, engine.SweepOptions{Step: func() error {
			done++
			r.Progress.Steps("calibrating the embedding", done, steps)
			return nil
		}})
		if err != nil {
			return nil, err
		}
		for _, x := range states {
			r.add(s, 0, x, nil, nil)
		}
	}
	s.blend(slices.Repeat([]float32{1}, r.width), 0.5)
	return s, nil
}

// floats returns a part's vectors, which compute makes if the part is not saved.
func (j *journal) floats(title string, compute func() (map[string][]float32, error)) (map[string][]float32, error) {
	if saved := j.load(title); saved != nil {
		vectors := map[string][]float32{}
		for name, r := range saved {
			vectors[name] = make([]float32, len(r.data)/4)
			copy(asBytes(vectors[name]), r.data)
		}
		return vectors, nil
	}
	vectors, err := compute()
	if err != nil {
		return nil, err
	}
	var records []record
	for _, name := range slices.Sorted(maps.Keys(vectors)) {
		if v := vectors[name]; len(v) > 0 {
			records = append(records, record{gguf.TensorInfo{Name: name, Type: gguf.F32, Shape: []int{len(v)}}, asBytes(v)})
		}
	}
	_, err = j.save(title, records)
	return vectors, err
}
