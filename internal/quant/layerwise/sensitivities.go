package layerwise

import (
	"context"
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
)

// sensitivities are the squared gradients from one backward pass of the original over some chunks, by name.
// A matrix has the squared norm of the loss gradient at its output, for each token; so
// has the embedding.
type sensitivities map[string][]float32

// The other entries of sensitivities. The first two follow a matrix's name.
const (
	firstRows      = ".first"          // each output's squared gradient, summed over first tokens
	otherRows      = ".other"          // and over the rest
	headWeights    = "head.weights"    // 1 - Σp² for each token
	headCovariance = "head.covariance" // of its inputs under those weights, row-major, on and above the diagonal
)

// SensitivityChunks is enough to tell matrices apart. A gradient for every token of the text
// would take half as long as all the rest, and gains about 1% as a weight.
const SensitivityChunks = 16

// split returns the chunks to take gradients on, and others to try roundings on, both spread over the text.
func (r *Run) split() (measured, others [][]int32) {
	count := min(SensitivityChunks, len(r.Chunks)/2)
	if r.original.HeadName() == "" { // such a chunk is short, and has one label
		count = min(2*SensitivityChunks, len(r.Chunks)/2)
	}
	if count == 0 {
		return r.Chunks, r.Chunks
	}
	for i := range count {
		measured = append(measured, r.Chunks[2*i*len(r.Chunks)/(2*count)])
		others = append(others, r.Chunks[(2*i+1)*len(r.Chunks)/(2*count)])
	}
	return measured, others
}

// loadSensitivities returns the saved sensitivities, or else computes and saves them.
func (r *Run) loadSensitivities(ctx context.Context) (sensitivities, error) {
	if r.sensitivities != nil {
		return r.sensitivities, nil
	}
	var err error
	r.sensitivities, err = r.shared.floats("survey", func() (map[string][]float32, error) { return r.backward(ctx) })
	return r.sensitivities, err
}

func (r *Run) backward(ctx context.Context) (sensitivities, error) {
	found, head := sensitivities{}, r.newStatistics([]string{arch.Embedding})
	all, _ := r.split()
	done, steps := int64(0), int64(2*r.original.Spec.Layers*len(all))
	// Nobody asks what follows the first few tokens of a prompt.
	o := engine.BackwardOptions{Fast: true, From: r.length / 32, Step: func() error {
		done++
		r.Progress.Steps("weighing tokens", done, steps)
		return nil
	}}
	o.Gradient = func(_ int, name string, g []float32) { found.addRows(r.original.Pool(), name, g, len(g)/r.length) }
	for chunks := range slices.Chunk(all, engine.SweepChunks(r.length)) {
		results, err := r.reference.Backward(ctx, chunks, o)
		if err != nil {
			return nil, err
		}
		for _, result := range results {
			for name, squares := range result.Outputs {
				found[name] = append(found[name], squares...)
			}
			found[arch.Embedding] = append(found[arch.Embedding], result.Embedding...)
			found[headWeights] = append(found[headWeights], result.Head...)
			r.add(head, result.States, nil, result.Head)
		}
		o.FirstChunk += len(chunks)
	}
	head.settle()
	covariance := make([]float32, r.width*r.width)
	for i := range covariance {
		covariance[i] = *head.covariance.At(i/r.width, i%r.width)
	}
	found[headCovariance] = covariance
	return found, r.original.Err()
}

// addRows takes in one chunk's gradient at a matrix's output, [tokens][rows].
func (s sensitivities) addRows(pool *parallel.Pool, name string, g []float32, rows int) {
	if s[name+firstRows] == nil {
		s[name+firstRows], s[name+otherRows] = make([]float32, rows), make([]float32, rows)
	}
	simd.AddSquares(s[name+firstRows], g)
	const taskRows = 128
	sums := s[name+otherRows]
	pool.Ranges(rows, taskRows, func(_, first, end int) {
		for token := range slices.Chunk(g[rows:], rows) {
			simd.AddSquares(sums[first:end], token[first:])
		}
	})
}

// addLookups adds to a tied embedding's covariance the cost of its errors as an
// embedding, where they meet a gradient that may point anywhere.
func (s sensitivities) addLookups(to *statistics, scale float32) {
	energy := scale * simd.Sum(s[arch.Embedding]) / float32(to.columns)
	for column := range to.columns {
		*to.covariance.At(column, column) += energy
	}
}

// tiedStatistics returns the covariance for an embedding that is also the head.
func (r *Run) tiedStatistics(ctx context.Context) (*statistics, error) {
	s := r.newStatistics([]string{arch.Embedding})
	if r.Gradients {
		found, err := r.loadSensitivities(ctx)
		if err != nil {
			return nil, err
		}
		for i, v := range found[headCovariance] {
			*s.covariance.At(i/r.width, i%r.width) = v
		}
		s.tokens = len(found[headWeights])
		found.addLookups(s, 1)
		return s, nil
	}
	sample, _ := r.split()
	done, steps := int64(0), int64(r.original.Spec.Layers*len(sample))
	for chunks := range slices.Chunk(sample, r.original.LongSweepChunks(r.length)) {
		states, err := r.original.Sweep(ctx, chunks, engine.SweepOptions{Step: func() error {
			done++
			r.Progress.Steps("calibrating the embedding", done, steps)
			return nil
		}})
		if err != nil {
			return nil, err
		}
		for _, x := range states {
			r.add(s, x, nil, nil)
		}
	}
	s.allowForLookups()
	return s, nil
}

// allowForLookups lets a share of the typical diagonal stand in for the embedding's side, where there are no gradients.
func (s *statistics) allowForLookups() {
	s.settle()
	s.blend(slices.Repeat([]float32{1}, s.columns), 0.5)
}

// floats returns a part's vectors, which compute makes if the part is not saved.
func (j *journal) floats(title string, compute func() (map[string][]float32, error)) (map[string][]float32, error) {
	if saved := j.load(title); saved != nil {
		vectors := map[string][]float32{}
		for name, r := range saved {
			vectors[name] = make([]float32, len(r.data)/4)
			copy(simd.AsBytes(vectors[name]), r.data)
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
			records = append(records, floatRecord(name, v))
		}
	}
	_, err = j.save(title, records)
	return vectors, err
}
