package engine

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/autograd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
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
	// Divergence is [tokens]: the KL divergence from a Teacher. It takes the place of Head.
	Divergence []float32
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
	// Teacher, if not nil, makes the loss the KL divergence from its predictions.
	Teacher *Teacher
	// LossOnly stops the pass once it has the Divergence.
	LossOnly bool
	// Learn, if not nil, sees what the weights' gradients are made from, for each chunk in turn. The layer of
	// the final norm is Spec.Layers. Learned follows a layer's last chunk, and may change that layer's tensors.
	Learn   func(layer int, f autograd.Factors)
	Learned func(layer int) error
	// From is the first position whose prediction counts in the loss.
	From int
	// Fast rounds the matrices whose shape allows it to Q8_0, and so runs them on the
	// integer kernels. Everything that is returned or observed is then approximate.
	Fast bool
	// Observe, if not nil, sees each matrix's input on the way forward, as in Sweep.
	Observe Observer
	// Gradient, if not nil, sees the gradient at the output of each matrix but an expert's,
	// [tokens][rows], and under arch.Embedding that at the embedding's output. chunk
	// counts from 0 in each call. It must neither keep nor change g.
	Gradient func(chunk int, name string, g []float32)
	// Step, if not nil, is called when a chunk has passed a block in either direction.
	// An error stops the pass.
	Step func() error
}

// backward is the state of one call of Backward.
type backward struct {
	*Native
	options  BackwardOptions
	tape     *autograd.Tape
	repacker *autograd.Repacker
	results  []Sensitivity
	// inputs has those of each block, and last those of the final norm.
	inputs     []*savedInputs
	savedBytes int64
	// These have each chunk's carried floats, and the gradient at them.
	carried, atCarried [][]float32
	images             []softtoken.Layout // for each chunk
}

// Backward finds, for each of some independent chunks, the gradients of its loss:
// the sum over its tokens of -log p(label). A ranker's loss is its score, and an
// embedder's is a random projection of the embedding, so that half the square of a change
// in it is on average what the cosine loses. The results do not depend on the thread count.
//
// It holds the input of every block, 4 × (Layers+2) × StreamWidth bytes for each token,
// and the weights and transposes of the head or of one block, which it runs again
// on the way back. Both go to files past the model's Room.
func (n *Native) Backward(ctx context.Context, chunks [][]int32, o BackwardOptions) ([]Sensitivity, error) {
	if err := n.checkLabels(chunks, o.Labels); err != nil || len(chunks) == 0 {
		return nil, err
	}
	b := &backward{
		Native: n, options: o, tape: autograd.New(n.runner), repacker: autograd.NewRepacker(n.Pool(), o.Fast),
		carried: make([][]float32, len(chunks)),
	}
	forward := SweepOptions{Observe: o.Observe, Step: o.Step, Entering: b.save, repacker: b.repacker}
	forward.carried = b.carried
	states, err := n.Sweep(ctx, chunks, forward)
	if err != nil {
		return nil, err
	}
	for i, own := range states {
		images, _ := softtoken.LayoutOf(chunks[i]) // the sweep has found them
		b.images = append(b.images, images)
		b.results = append(b.results, Sensitivity{Outputs: map[string][]float32{}, States: own})
	}
	b.repacker.Transposes = !o.LossOnly
	gradients, err := b.throughLoss(ctx)
	if err != nil || o.LossOnly {
		return b.results, err
	}
	for _, own := range b.carried {
		b.atCarried = append(b.atCarried, make([]float32, len(own)))
	}
	for index := n.Spec.Layers - 1; index >= 0; index-- {
		if err := b.throughLayer(ctx, index, gradients); err != nil {
			return nil, err
		}
	}
	embedding, err := b.withTransposes(n.embedding)
	if err != nil {
		return nil, err
	}
	for i, g := range gradients {
		pass := autograd.Pass{
			Weights: embedding, IDs: chunks[i], Separator: n.separator, Observe: b.observer(i),
			Carried: b.carried[i], AtCarried: b.atCarried[i],
		}
		pass.Images, err = n.softRows(ctx, n.alone(nil, 0, len(chunks[i]), 0, b.images[i])[0])
		if err != nil {
			return nil, err
		}
		if err := b.tape.Backward(pass, g); err != nil {
			return nil, err
		}
	}
	return b.results, nil
}

// withTransposes returns the weights of a block at one of the model's ends, which is read again if it has matrices.
func (b *backward) withTransposes(end *layer) (*weights.Block, error) {
	if !slices.ContainsFunc(end.Graph.Nodes, graph.Is[graph.Linear]) {
		return end.Block, nil
	}
	loader := b.loader(nil)
	loader.Pack = b.repacker.Pack
	return loader.Block(end.Graph)
}

// throughLoss replaces each chunk's stream after the last block with the gradient there, and returns them.
func (b *backward) throughLoss(ctx context.Context) ([][]float32, error) {
	atStates := b.poolingGradient
	if b.Spec.Graph.Head != nil {
		head, err := b.loadHeadPieces()
		if err != nil {
			return nil, err
		}
		atStates = head.gradient
	}
	final, err := b.withTransposes(b.final)
	if err != nil {
		return nil, err
	}
	streams, err := b.inputs[b.Spec.Layers].read()
	if err != nil {
		return nil, err
	}
	for i, stream := range streams {
		g, err := atStates(ctx, i)
		if err != nil {
			return nil, err
		}
		if b.options.LossOnly {
			continue
		}
		pass := autograd.Pass{
			Weights: final, Rows: stream, AtInput: stream, Observe: b.observer(i), Learn: b.learner(b.Spec.Layers),
		}
		if err := b.tape.Backward(pass, g); err != nil {
			return nil, err
		}
	}
	return streams, b.learned(b.Spec.Layers)
}

func (b *backward) learner(layer int) func(autograd.Factors) {
	if b.options.Learn == nil {
		return nil
	}
	return func(f autograd.Factors) { b.options.Learn(layer, f) }
}

func (b *backward) learned(layer int) error {
	if b.options.Learned == nil {
		return nil
	}
	return b.options.Learned(layer)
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
		chunks := len(b.carried)
		b.savedBytes += 4 * int64(len(hidden)) * int64(chunks)
		store := b.storeFor(b.savedBytes)
		if layer == b.Spec.Layers { // these become the gradients
			store = nil
		}
		b.inputs = append(b.inputs, newSavedInputs(chunks, store))
	}
	b.inputs[layer].save(chunk, hidden)
}

// dropWeights frees the blocks that are done with. Left alone, the collector
// would let them pile up to the size of all the saved streams.
func dropWeights() { runtime.GC() }

// throughLayer takes each chunk's gradient from a block's output to its input.
func (b *backward) throughLayer(ctx context.Context, index int, gradients [][]float32) error {
	dropWeights()
	loader := b.streamingLoader(index)
	loader.Pack = b.repacker.Pack
	l, err := b.load(loader, index, nil)
	if err != nil {
		return err
	}
	streams, err := b.inputs[index].read()
	if err != nil {
		return err
	}
	pass := autograd.Pass{Weights: l.Block, Learn: b.learner(index)}
	if d := b.deviceOf(index, false); d != nil {
		pass.Queue = d.Queue
	}
	for i, g := range gradients {
		if err := ctx.Err(); err != nil {
			return err
		}
		pass.Rows, pass.Long, pass.Observe = streams[i], b.IsLong(len(g)/b.streamWidth()), b.observer(i)
		pass.Carried, pass.AtCarried, pass.Layout = b.carried[i], b.atCarried[i], b.images[i]
		err := b.tape.Backward(pass, g)
		if err := cmp.Or(b.Err(), err); err != nil {
			return err
		}
		if !simd.IsFinite(simd.Dot(g, g)) {
			return b.notFinite("the gradient in", index)
		}
		if b.options.Step != nil {
			if err := b.options.Step(); err != nil {
				return err
			}
		}
	}
	runtime.KeepAlive(b.inputs[index])
	b.inputs[index] = nil
	return b.learned(index)
}

// observer shows one chunk's gradients to the caller, and records each token's squared norm.
func (b *backward) observer(chunk int) func(autograd.Gradient) {
	result := &b.results[chunk]
	return func(g autograd.Gradient) {
		if b.options.Gradient != nil && g.Tokens == nil {
			b.options.Gradient(chunk, g.Tensor, g.Values)
		}
		squares := make([]float32, len(g.Values)/g.Width)
		b.Pool().Ranges(len(squares), cpu.RowsPerTask, func(_, first, end int) {
			for row := first; row < end; row++ {
				values := g.Values[row*g.Width:][:g.Width]
				squares[row] = simd.Dot(values, values)
			}
		})
		if g.Tokens != nil {
			byToken := make([]float32, len(result.States)/b.Spec.Width)
			for pair, token := range g.Tokens {
				byToken[token] += squares[pair]
			}
			squares = byToken
		}
		if g.Tensor == arch.Embedding {
			result.Embedding = squares
		} else {
			result.Outputs[g.Tensor] = squares
		}
	}
}
