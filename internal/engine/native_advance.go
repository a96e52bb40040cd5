package engine

import (
	"context"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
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
		if d != nil {
			_, starts := n.gpuPage(d)
			loaded.offloaded.PageAt = starts[n.Spec.Graph.CacheLayer(index)]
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

// RepackNext repacks at once one of the blocks that would be repacked as some models run, if there is one.
// It is from the first model that has any.
func RepackNext(models ...*Model) (repacked bool, err error) {
	for _, m := range models {
		repacked, err = m.residence.RepackNext(m.Pool())
		if repacked || err != nil {
			break
		}
	}
	return repacked, err
}

// Settle repacks all such blocks, so that the model's speed is steady.
func (m *Model) Settle() error {
	for {
		if repacked, err := RepackNext(m); !repacked {
			return err
		}
	}
}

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
	states, err := n.advanceOnHost(ctx, steps)
	if err != nil {
		return nil, err
	}
	if n.hostBlocks() < len(n.resident) {
		n.advanceOnGPUs(steps, nil)
		states = cpu.GatherWanted(n.stream, n.Spec.Width, n.spans)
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
	return finals, n.Err()
}

// advanceOnHost embeds the steps, and takes them through the blocks that the CPU runs.
func (n *Native) advanceOnHost(ctx context.Context, steps []Step) ([]float32, error) {
	if err := n.residence.Step(n.Pool()); err != nil {
		return nil, err
	}
	if err := n.embedSteps(ctx, steps); err != nil {
		return nil, err
	}
	states, carried, lastWriter := n.stream, n.carried, n.Spec.Graph.LastWriter()
	if n.hostBlocks() < len(n.resident) { // a GPU takes all tokens
		lastWriter = len(n.resident)
	}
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
	return states, nil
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
		if r := s.Session.recurrence; r != nil && r.lost {
			return errStateLost
		}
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
