package engine

import (
	"context"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/engine/weights"
)

// finalOnGPU returns the final norm if the head's GPU applies it, and otherwise nil.
func (n *Native) finalOnGPU() *gpu.Norm {
	if !n.wholeBlocks {
		return nil
	}
	if n.gpuFinal == nil {
		n.gpuFinal = n.headDevice().LoadFinal(n.final.Block)
	}
	return n.gpuFinal
}

// predictsOnGPU reports whether the last GPU can take the steps from its blocks straight to logits.
func (n *Native) predictsOnGPU(steps []Step) bool {
	if n.finalOnGPU() == nil || n.draft != nil || n.headDevice().first == n.headDevice().end {
		return false
	}
	isVariant := func(s Step) bool { return s.Session.model != n.Model }
	return !slices.ContainsFunc(steps, isVariant) && n.loadHead() == nil && n.head.Delta == weights.Delta{}
}

func (n *Native) predictOnGPU(ctx context.Context, steps []Step, logits []float32) error {
	if _, err := n.advanceOnHost(ctx, steps); err != nil {
		return err
	}
	head, tokens := offload.Head{Final: n.gpuFinal, Linear: n.head, Logits: logits, Pool: n.Pool()}, 0
	for _, s := range steps {
		if len(s.Tokens) > 0 {
			head.Wanted, tokens = append(head.Wanted, s.Wanted), tokens+s.Wanted
		}
	}
	n.advanceOnGPUs(steps, &head)
	n.SoftCap(logits[:tokens*n.Spec.Vocabulary], n.Spec.Graph.LogitCap)
	return n.Err()
}

// advanceOnGPUs takes the stream through the rest of the blocks. With a head, it does not come back from the last GPU.
func (n *Native) advanceOnGPUs(steps []Step, head *offload.Head) {
	n.markUnwanted(steps)
	share := 0
	for index, d := range n.devices {
		if d.first == d.end || len(n.stream) == 0 {
			continue
		}
		pass := offload.Pass{
			Blocks: n.blocksOn(d, n.offloaded[:0]), Spans: n.gpuSpans[:0],
			CacheType: n.CacheType, Stream: n.stream, Resident: true,
			Carried: n.carried, Carries: d.end < len(n.resident),
		}
		paged := slices.ContainsFunc(n.resident[d.first:d.end], func(l *layer) bool { return l.Graph.Attention != nil })
		for i, span := range n.spans {
			if span.Tokens == 0 {
				continue
			}
			s, own := steps[i].Session, gpuSpan(span)
			own.State = s.recurrence.onGPU(index)
			if paged {
				own.Pages = s.gpuPages[share]
			}
			pass.Spans = append(pass.Spans, own)
		}
		if d.end == len(n.resident) {
			pass.First, pass.Head = n.spans[0].Unwanted, head
		}
		d.Run(pass)
		clear(pass.Blocks) // so that the blocks and the pages can be freed
		clear(pass.Spans)
		n.offloaded, n.gpuSpans = pass.Blocks, pass.Spans
		if paged {
			share++
		}
	}
}

// blocksOn appends the resident blocks of a GPU.
func (n *Native) blocksOn(d *device, blocks []*offload.Block) []*offload.Block {
	for _, l := range n.resident[d.first:d.end] {
		blocks = append(blocks, l.offloaded)
	}
	return blocks
}

// gpuSpan leaves out the pages and the state.
func gpuSpan(s cpu.Span) gpu.Span {
	span := gpu.Span{Position: s.Position, Tokens: s.Tokens, Long: s.Long}
	if len(s.Layout) > 0 {
		span.Images = s.Layout
	}
	return span
}
