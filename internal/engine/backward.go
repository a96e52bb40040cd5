package engine

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// Sensitivity is how much one chunk's loss depends on each token at each matrix.
type Sensitivity struct {
	// Outputs[tensor name] is [tokens]: the squared norm of the loss gradient at the
	// output of a block's matrix (for attn_q and attn_k: before norm and rope),
	// summed over the token's experts.
	Outputs   map[string][]float32
	Embedding []float32 // [tokens]: the squared norm of the gradient at the embedding's output
	Head      []float32 // [tokens]: 1 - Σ p², or nil for a model that embeds or ranks
	States    []float32 // [tokens][Width]: the head's input
}

// BackwardOptions adjusts Backward.
type BackwardOptions struct {
	// Labels are sampled from the model's own prediction at each position. Chunk i
	// has a generator seeded by Seed and FirstChunk+i, so its labels do not depend on
	// how chunks are grouped.
	Seed       uint64
	FirstChunk int
	// Labels, if not nil, is [chunks][tokens], and is used in place of sampling.
	Labels [][]int32
	// From is the first position whose prediction counts in the loss.
	From int
	// Fast rounds the matrices whose shape allows it to Q8_0, and so runs them on the
	// integer kernels. Everything that is returned or observed is then approximate.
	Fast bool
	// Observe, if not nil, sees each matrix's input on the way forward, as in Sweep.
	Observe Observer
	// Gradient, if not nil, sees the gradient at the output of each matrix but an expert's,
	// [tokens][rows], and under model.Embedding that at the embedding's output. chunk
	// counts from 0 in each call. It must neither keep nor change g.
	Gradient func(chunk int, name string, g []float32)
	// Step, if not nil, is called when a chunk has passed a block in either direction.
	// An error stops the pass.
	Step func() error
}

// backward is the state of one call of Backward.
type backward struct {
	*Model
	options BackwardOptions
	results []Sensitivity
	// streams[layer][chunk] is the residual stream before a block, or before the final norm.
	streams [][][]float32

	cache      *matrix.Cache
	unrotaries rotaries
	gradients  gradientBuffers
	scratch    []workerScratch // for each thread
}

type workerScratch struct {
	row       []float32
	attention attentionTiles
}

// row returns a buffer that belongs to one thread.
func (b *backward) row(worker, length int) []float32 {
	s := &b.scratch[worker]
	s.row = matrix.Grow(s.row, length)
	return s.row
}

// Backward finds, for each of some independent chunks, the gradients of its loss:
// the sum over its tokens of -log p(label). A ranker's loss is its score, and an
// embedder's is a random projection of the embedding, so that half the square of a change
// in it is on average what the cosine loses. The results do not depend on the thread count.
//
// It holds the input of every block, 4 × (Layers+2) × Width bytes for each token,
// and the weights and transposes of the head or of one block, which it runs again
// on the way back.
func (m *Model) Backward(ctx context.Context, chunks [][]int32, o BackwardOptions) ([]Sensitivity, error) {
	if err := m.checkLabels(chunks, o.Labels); err != nil || len(chunks) == 0 {
		return nil, err
	}
	b := &backward{
		Model: m, options: o, results: make([]Sensitivity, len(chunks)),
		streams: make([][][]float32, m.Spec.Layers+1), scratch: make([]workerScratch, m.pool.Threads()),
	}
	r := newRepacker(m.pool, o.Fast)
	states, err := m.Sweep(ctx, chunks, SweepOptions{Observe: o.Observe, Step: o.Step, repacker: r, Entering: b.save})
	if err != nil {
		return nil, err
	}
	for i := range b.results {
		b.results[i] = Sensitivity{Outputs: map[string][]float32{}, States: states[i]}
	}

	r.transposes = true
	if m.HeadName() == "" {
		err = b.throughPooling()
	} else {
		err = b.throughHead(ctx, r)
	}
	if err != nil {
		return nil, err
	}
	gradients := b.streams[m.Spec.Layers]
	b.prepareAttention(chunks)
	for index := m.Spec.Layers - 1; index >= 0; index-- {
		if err := b.throughLayer(ctx, r, index, gradients); err != nil {
			return nil, err
		}
	}
	for i, g := range gradients {
		if err := b.throughEmbedding(chunks[i], g); err != nil {
			return nil, err
		}
		b.results[i].Embedding = b.measure(i, model.Embedding, g, m.Spec.Width)
	}
	return b.results, nil
}

// throughEmbedding takes g from the first state to the tokens' rows.
func (b *backward) throughEmbedding(tokens []int32, g []float32) error {
	d := &b.gradients
	d.middle = matrix.Grow(d.middle, len(g))
	err := b.lookUp(tokens, 0, d.middle)
	b.throughNorm(g, d.middle, b.embedding.norm)
	simd.Affine(g, g, 0, b.embedding.scale)
	return err
}

func (m *Model) checkLabels(chunks, labels [][]int32) error {
	if labels != nil && len(labels) != len(chunks) {
		return fmt.Errorf("there are labels for %d chunks, not %d", len(labels), len(chunks))
	}
	for i, tokens := range chunks {
		switch {
		case len(tokens) == 0:
			return fmt.Errorf("chunk %d has no tokens", i)
		case labels == nil:
		case len(labels[i]) != len(tokens):
			return fmt.Errorf("chunk %d has %d labels for %d tokens", i, len(labels[i]), len(tokens))
		case slices.Min(labels[i]) < 0 || int(slices.Max(labels[i])) >= m.Spec.Vocabulary:
			return fmt.Errorf("chunk %d has a label outside the vocabulary of %d", i, m.Spec.Vocabulary)
		}
	}
	return nil
}

func (b *backward) save(layer, chunk int, hidden []float32) {
	if chunk == 0 {
		dropWeights()
	}
	b.streams[layer] = append(b.streams[layer], slices.Clone(hidden))
}

// dropWeights frees the blocks that are done with. Left alone, the collector
// would let them pile up to the size of all the saved streams.
func dropWeights() { runtime.GC() }

// throughLayer takes each chunk's gradient from a block's output to its input.
func (b *backward) throughLayer(ctx context.Context, r *repacker, index int, gradients [][]float32) error {
	dropWeights()
	w, err := b.streaming(index, r).layer(index)
	if err != nil {
		return err
	}
	for i, g := range gradients {
		if err := ctx.Err(); err != nil {
			return err
		}
		b.throughBlock(w, i, b.streams[index][i], g)
		if err := b.Err(); err != nil {
			return err
		}
		if sum := float64(simd.Dot(g, g)); math.IsNaN(sum) || math.IsInf(sum, 0) {
			return fmt.Errorf("the gradient in block %d (blk.%d.*) of %s is not finite: its weights are damaged or overflow, so fetch or convert it again", index, index, b.Source.Name)
		}
		if b.options.Step != nil {
			if err := b.options.Step(); err != nil {
				return err
			}
		}
	}
	b.streams[index] = nil
	return nil
}

// measure shows a gradient to the caller, and returns the squared norms of its rows.
func (b *backward) measure(chunk int, name string, g []float32, width int) []float32 {
	if b.options.Gradient != nil {
		b.options.Gradient(chunk, name, g)
	}
	squares := make([]float32, len(g)/width)
	b.eachRow(g, width, func(row []float32, offset int) { squares[offset/width] = simd.Dot(row, row) })
	return squares
}
