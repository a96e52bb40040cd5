package engine

import (
	"context"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/engine/recurrent"
)

func (n *Native) start(ctx context.Context, s *Session) error {
	if n.resident == nil {
		if err := n.checkRoom(); err != nil {
			return err
		}
	}
	for index := len(n.resident); index < n.Spec.Layers; index++ {
		if err := ctx.Err(); err != nil {
			return err
		}
		d := n.deviceOf(index, true)
		l := n.residentLoader(d)
		if !n.wholeBlocks {
			d = nil
		}
		loaded, err := n.load(l, index, d)
		if err != nil {
			return err
		}
		n.resident = append(n.resident, loaded)
	}
	s.caches, s.layout = n.hostCaches(), n.pages()
	if n.stateSize() > 0 {
		s.recurrence = &recurrence{memories: make([]recurrent.Memory, n.Spec.Layers+1), before: -1}
	}
	return nil
}

// hostCaches returns a new KV cache for each block that keeps it on the CPU, and nil for one that has no
// attention, or shares another's cache.
func (n *Native) hostCaches() []*matmul.Cache {
	caches := make([]*matmul.Cache, n.hostBlocks())
	for index := range caches {
		if n.Spec.Graph.CacheLayer(index) == index {
			caches[index] = n.newCache(n.Spec.Graph.Layers[index])
		}
	}
	if n.draft != nil {
		caches = append(caches, n.newCache(n.draft.layer.Graph))
	}
	return caches
}

func (n *Native) hostPageBytes() int {
	bytes := 0
	for _, cache := range n.hostCaches() {
		if cache != nil {
			bytes += cache.PageBytes()
		}
	}
	return bytes
}

// Settle repacks at once the weights that would be repacked as the model runs, so that its speed is steady.
func (m *Model) Settle() error { return m.residence.Settle(m.Pool()) }

// Unload frees the blocks, after which no session may be used.
func (m *Model) Unload() {
	if n := m.Native(); n != nil {
		n.resident, n.shared, n.freeStates = nil, nil, nil
		n.residence.Forget()
	}
	for _, d := range m.devices {
		d.ForgetGraphs()
		d.Collect()
	}
}

func (n *Native) advance(ctx context.Context, steps []Step) ([]float32, error) {
	if err := n.residence.Step(n.Pool()); err != nil {
		return nil, err
	}
	if err := n.embedSteps(ctx, steps); err != nil {
		return nil, err
	}
	states, carried, lastWriter := n.stream, n.carried, n.Spec.Graph.LastWriter()
	for index, l := range n.resident[:n.hostBlocks()] {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if index == lastWriter+1 {
			carried = n.dropUnwanted(carried)
		}
		deltas, cache := l.HasDeltas, n.Spec.Graph.CacheLayer(index)
		for i, s := range steps {
			span := &n.spans[i]
			span.Cache, span.Weights = s.Session.caches[cache], s.Session.model.Native().resident[index].Block
			if r := s.Session.recurrence; r != nil {
				span.Memory = &r.memories[index]
			}
			deltas = deltas || span.Weights != l.Block
		}
		if index == lastWriter && n.draft == nil {
			n.markUnwanted(steps)
		}
		pass := cpu.Pass{Weights: l.Block, Rows: states, Carried: carried, Spans: n.spans}
		states = n.runner.Run(l.program(deltas), pass)
	}
	if n.hostBlocks() < len(n.resident) {
		states = n.advanceOnGPUs(steps)
	}
	if err := n.Err(); err != nil {
		return nil, err
	}
	if n.draft != nil {
		return n.finishWithDraft(steps)
	}
	finals := states[:0]
	for _, s := range steps {
		size := s.Wanted * n.streamWidth()
		finals = append(finals, s.Session.model.Native().finish(states[:size])...)
		states = states[size:]
	}
	return finals, nil
}

// finishWithDraft needs the states of all tokens, wanted or not.
func (n *Native) finishWithDraft(steps []Step) ([]float32, error) {
	if !n.draft.ReadsStreams {
		n.finish(n.stream)
	}
	if err := n.follow(steps); err != nil {
		return nil, err
	}
	n.markUnwanted(steps)
	wanted := cpu.GatherWanted(n.stream, n.streamWidth(), n.spans)
	if n.draft.ReadsStreams {
		return n.finish(wanted), nil
	}
	return wanted, nil
}

// embedSteps fills the spans and the stream, and gives the sessions the pages that they lack.
func (n *Native) embedSteps(ctx context.Context, steps []Step) error {
	n.spans = n.spans[:0]
	tokens := 0
	for _, s := range steps {
		span := matmul.Span{Position: len(s.Session.tokens), Tokens: len(s.Tokens)}
		images, err := s.Session.imagesWith(s.Tokens)
		if err != nil {
			return err
		}
		if end := span.Position + span.Tokens; images.Cut(span.Position, end) != end {
			return errPartOfImage
		}
		n.spans = append(n.spans, cpu.Span{Span: span, Long: s.Session.long, Layout: images})
		tokens += span.Tokens
		s.Session.slide(span.Position + span.Tokens)
	}
	n.stream = matmul.Grow(n.stream, tokens*n.streamWidth())
	n.carried = matmul.Grow(n.carried, tokens*n.Spec.Graph.Carried)
	rest, carried := n.stream, n.carried
	for i, s := range steps {
		size, carriedSize := len(s.Tokens)*n.streamWidth(), len(s.Tokens)*n.Spec.Graph.Carried
		err := s.Session.model.Native().embed(ctx, s.Tokens, n.spans[i:i+1], rest[:size], carried[:carriedSize])
		if err != nil {
			return err
		}
		rest, carried = rest[size:], carried[carriedSize:]
	}
	return nil
}

// dropUnwanted narrows the spans to the tokens that the stream still has, and returns their carried floats.
func (n *Native) dropUnwanted(carried []float32) []float32 {
	carried = cpu.GatherWanted(carried, n.Spec.Graph.Carried, n.spans)
	for i := range n.spans {
		s := &n.spans[i]
		s.Position += s.Unwanted
		s.Tokens -= s.Unwanted
		s.Unwanted = 0
	}
	return carried
}

func (n *Native) markUnwanted(steps []Step) {
	for i, s := range steps {
		n.spans[i].Unwanted = len(s.Tokens) - s.Wanted
	}
}

// advanceOnGPUs takes the stream through the rest of the blocks, and returns the wanted tokens' rows.
func (n *Native) advanceOnGPUs(steps []Step) []float32 {
	n.markUnwanted(steps)
	share := 0
	for _, d := range n.devices {
		if d.first == d.end || len(n.stream) == 0 {
			continue
		}
		pass := offload.Pass{
			Blocks: n.offloaded[:0], Spans: n.gpuSpans[:0], CacheType: n.CacheType, Stream: n.stream, Resident: true,
		}
		for _, l := range n.resident[d.first:d.end] {
			pass.Blocks = append(pass.Blocks, l.offloaded)
		}
		for i, span := range n.spans {
			if span.Tokens > 0 {
				pages := steps[i].Session.gpuPages[share]
				pass.Spans = append(pass.Spans, gpu.Span{
					Pages: pages, Position: span.Position, Tokens: span.Tokens, Long: span.Long,
				})
			}
		}
		if d.end == len(n.resident) {
			pass.First = n.spans[0].Unwanted
		}
		d.Run(pass)
		clear(pass.Blocks) // so that the blocks and the pages can be freed
		clear(pass.Spans)
		n.offloaded, n.gpuSpans = pass.Blocks, pass.Spans
		share++
	}
	return cpu.GatherWanted(n.stream, n.Spec.Width, n.spans)
}
