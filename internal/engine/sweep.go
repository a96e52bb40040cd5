package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/autograd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// SweepChunks returns how many chunks of a length to sweep together. Loading a block then takes about
// a tenth of the time.
func SweepChunks(length int) int { return max(1, 4096/length) }

// LongSweepChunks is SweepChunks for a job that keeps nothing of a token but its residual stream, and so can load
// each block less often. room, if not 0, is the Bytes of the engine's Room.
func LongSweepChunks(spec *arch.Spec, length int, room int64) int {
	const mostTokens, mostBytes = 1 << 15, 256 << 20
	if spec.Graph == nil { // llama.cpp holds all blocks
		return SweepChunks(length)
	}
	tokenBytes := 4 * hiddenWidth(spec.Graph)
	tokens := min(mostTokens, int(min(mostBytes, cmp.Or(room, mostBytes)))/tokenBytes)
	return max(SweepChunks(length), tokens/length)
}

// LongSweepChunks is the function of that name for the model's own Room.
func (m *Model) LongSweepChunks(length int) int { return LongSweepChunks(m.Spec, length, m.room) }

// SweepOptions adjusts Sweep.
type SweepOptions struct {
	// From is the first position whose final state is wanted.
	From int
	// Observe, if not nil, sees every matrix's input, the head's too.
	Observe Observer
	// Draft lets Observe see the matrices of an MTP head too, if From is 0.
	Draft bool
	// Step, if not nil, is called when a chunk has passed a block. An error stops the sweep.
	Step func() error
	// Entering, if not nil, sees the residual stream before each block, and last before the final norm.
	Entering func(layer, chunk int, hidden []float32)

	// These are for the backward pass. carried, if not nil, is given each chunk's carried floats.
	repacker *autograd.Repacker
	carried  [][]float32
}

// Sweep runs independent chunks, and returns each one's final states, [tokens
// from From][Width], for Logits. It holds one block's weights at a time, so the
// model may be larger than memory.
func (m *Model) Sweep(ctx context.Context, chunks [][]int32, o SweepOptions) ([][]float32, error) {
	return m.backend.sweep(ctx, chunks, o)
}

func (n *Native) sweep(ctx context.Context, chunks [][]int32, o SweepOptions) ([][]float32, error) {
	width := n.streamWidth()
	states := make([][]float32, len(chunks))
	if o.carried == nil {
		o.carried = make([][]float32, len(chunks))
	}
	s := &sweeper{Native: n, SweepOptions: o, kept: map[*device]*sweptChunk{}}
	for i, tokens := range chunks {
		images, err := n.layOut(nil, 0, tokens)
		if err != nil {
			return nil, err
		}
		s.images = append(s.images, images)
		states[i] = matmul.Grow(nil, len(tokens)*width)
		o.carried[i] = matmul.Grow(nil, len(tokens)*n.Spec.Graph.Carried)
		if err := n.embed(ctx, tokens, n.alone(nil, 0, len(tokens), 0, images), states[i], o.carried[i]); err != nil {
			return nil, err
		}
	}
	for index := range n.Spec.Layers {
		if err := s.block(ctx, index, states); err != nil {
			return nil, err
		}
	}
	for i := range states {
		if o.Entering != nil {
			o.Entering(n.Spec.Layers, i, states[i])
		}
		states[i] = n.finish(states[i][o.From*width:])
		if width > n.Spec.Width { // so that the streams can be freed
			states[i] = slices.Clone(states[i])
		}
		if o.Observe != nil && n.HeadName() != "" {
			o.Observe([]string{n.HeadName()}, []Input{{X: states[i]}})
		}
	}
	if o.Draft && o.Observe != nil && o.From == 0 && n.Spec.Graph.Draft != nil {
		return states, s.draftHead(ctx, chunks, states)
	}
	return states, n.Err()
}

// draft shows the inputs of the MTP head's matrices. Its layer is no step, and no stream enters it.
func (s *sweeper) draftHead(ctx context.Context, chunks [][]int32, finals [][]float32) error {
	streams, err := s.DraftStreams(chunks, finals, s.Observe)
	if err != nil {
		return err
	}
	s.Step, s.Entering = nil, nil
	return s.block(ctx, s.Spec.Layers, streams)
}

func (n *Native) observing(observe Observer) func(*graph.Site, []float32) {
	return func(site *graph.Site, x []float32) { observe(site.Tensors(), n.inputsOf(site, x)) }
}

// sweeper is one call of Sweep.
type sweeper struct {
	*Native
	SweepOptions
	kept   map[*device]*sweptChunk
	images []softtoken.Layout // for each chunk
}

// sweptChunk is what a GPU keeps of one chunk in one block, from batch to batch.
type sweptChunk struct {
	cache        gpu.Cache
	pages        []gpu.Memory
	state, spare gpu.Buffer
}

// block takes all chunks through one block.
func (s *sweeper) block(ctx context.Context, index int, states [][]float32) error {
	l := s.streamingLoader(index)
	l.KeepDeltas = s.keepsDeltas() && s.Observe == nil
	if s.repacker != nil {
		l.Pack = s.repacker.Pack
	}
	var whole *device
	if s.wholeBlocks && s.Observe == nil {
		whole = s.deviceOf(index, false)
	}
	loaded, err := s.load(l, index, whole)
	if err != nil {
		return err
	}
	for i, hidden := range states {
		if s.Entering != nil {
			s.Entering(index, i, hidden)
		}
		if err := s.chunk(ctx, index, loaded, hidden, i); err != nil {
			return err
		}
		if s.Step != nil {
			if err := s.Step(); err != nil {
				return err
			}
		}
		if !simd.IsFinite(simd.Sum(hidden)) {
			return s.notFinite("the output of", index)
		}
	}
	return nil
}

func (m *Model) notFinite(what string, block int) error {
	return fmt.Errorf("%s block %d (blk.%[2]d.*) of %s is not finite: "+
		"its weights are damaged or overflow, so fetch or convert it again", what, block, m.Source.Name)
}

// chunk takes one chunk through a block, a batch at a time.
func (s *sweeper) chunk(ctx context.Context, index int, l *layer, hidden []float32, chunk int) error {
	width, carried, images := s.streamWidth(), s.SweepOptions.carried[chunk], s.images[chunk]
	tokens := len(hidden) / width
	for first, end := 0, 0; first < tokens; first = end {
		if err := ctx.Err(); err != nil {
			return err
		}
		end = min(tokens, images.Cut(first, min(tokens, first+s.batchLength())))
		rows := hidden[first*width : end*width]
		ownCarried := carried[first*s.Spec.Graph.Carried : end*s.Spec.Graph.Carried]
		if l.offloaded != nil {
			span := gpuSpan(s.alone(nil, first, end-first, tokens, images)[0])
			s.onGPU(s.deviceOf(index, false), l, span, rows, ownCarried)
			continue
		}
		pass := cpu.Pass{Weights: l.Block, Rows: rows, Carried: ownCarried}
		pass.Spans = s.alone(s.cacheFor(l.Graph), first, end-first, tokens, images)
		if index == s.Spec.Layers-1 {
			pass.Spans[0].Unwanted = min(max(s.From, first), end) - first
		}
		if s.Observe == nil {
			s.runner.Run(l.program(l.HasDeltas), pass)
			continue
		}
		pass.Observe = s.observing(s.Observe)
		s.runner.Run(cpu.Compile(lower.Whole(l.Graph), cpu.Options{Observed: l.Graph.Sites()}), pass)
	}
	return s.Err()
}

func (s *sweeper) onGPU(d *device, l *layer, span gpu.Span, rows, carried []float32) {
	if s.kept[d] == nil {
		s.kept[d] = &sweptChunk{}
	}
	k, stateSize := s.kept[d], l.Graph.StateSize()
	if cache := offload.CacheOf(l.Graph, s.CacheType); cache != k.cache && l.Graph.Attention != nil {
		k.cache, k.pages = cache, nil // another shape's bytes may be NaN in this one
	}
	for l.Graph.Attention != nil && len(k.pages)*matmul.PagePositions < span.Position+span.Tokens {
		k.pages = append(k.pages, d.Zeros(k.cache.PageBytes()))
	}
	span.Pages, span.State = k.pages, gpu.State{Before: d.Grow(&k.state, stateSize), After: d.Grow(&k.spare, stateSize)}
	k.state, k.spare = k.spare, k.state
	d.Run(offload.Pass{
		Blocks: []*offload.Block{l.offloaded}, CacheType: s.CacheType, Spans: []gpu.Span{span}, Stream: rows,
		Carried: carried, Carries: true,
	})
}
