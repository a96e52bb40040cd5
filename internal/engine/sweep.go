package engine

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// SweepChunks returns how many chunks of a length to sweep together: enough that
// loading a block is a small part of running it.
func SweepChunks(length int) int { return max(1, 4096/length) }

// SweepOptions adjusts Sweep.
type SweepOptions struct {
	// From is the first position whose final state is wanted.
	From int
	// Observe, if not nil, sees every matrix's input, the head's too.
	Observe Observer
	// Step, if not nil, is called when a chunk has passed a block. An error stops the sweep.
	Step func() error

	// Entering, if not nil, sees the residual stream before each block, and last before the final norm.
	Entering func(layer, chunk int, hidden []float32)

	repacker *repacker // for the backward pass
}

// Sweep runs independent chunks, and returns each one's final states, [tokens
// from From][Width], for Logits. It holds one block's weights at a time, so the
// model may be larger than memory.
func (m *Model) Sweep(ctx context.Context, chunks [][]int32, o SweepOptions) ([][]float32, error) {
	if m.guest != nil {
		return m.sweepGuest(ctx, chunks, o)
	}
	width := m.Spec.Width
	states := make([][]float32, len(chunks))
	for i, tokens := range chunks {
		states[i] = matrix.Grow(nil, len(tokens)*width)
		if err := m.embed(tokens, 0, states[i]); err != nil {
			return nil, err
		}
	}
	s := sweep{Model: m, SweepOptions: o, cache: m.newCache(m.CacheType, 1), pages: map[*card][]gpu.Memory{}}
	for index := range m.Spec.Layers {
		l := m.streaming(index, o.repacker)
		l.apart = m.splits() && o.Observe == nil
		w, err := l.layer(index)
		if err != nil {
			return nil, err
		}
		for i, hidden := range states {
			if o.Entering != nil {
				o.Entering(index, i, hidden)
			}
			if err := cmp.Or(s.chunk(ctx, w, l.card, hidden), m.Err()); err != nil {
				return nil, err
			}
			if o.Step != nil {
				if err := o.Step(); err != nil {
					return nil, err
				}
			}
			if sum := float64(simd.Sum(hidden)); math.IsNaN(sum) || math.IsInf(sum, 0) {
				return nil, fmt.Errorf("the output of block %d (blk.%d.*) of %s is not finite: its weights are damaged or overflow, so fetch or convert it again", index, index, m.Source.Name)
			}
		}
	}
	for i := range states {
		if o.Entering != nil {
			o.Entering(m.Spec.Layers, i, states[i])
		}
		states[i] = states[i][o.From*width:]
		m.normalize(states[i], m.finalNorm)
		if o.Observe != nil && m.HeadName() != "" {
			o.Observe([]string{m.HeadName()}, []Input{{X: states[i]}})
		}
	}
	return states, nil
}

// sweep has the keys and values of one chunk in one block.
type sweep struct {
	*Model
	SweepOptions
	cache *matrix.Cache
	pages map[*card][]gpu.Memory
}

// chunk takes one through a block, which is on a card or for nil on the CPU.
func (s *sweep) chunk(ctx context.Context, w *layer, c *card, hidden []float32) error {
	width := s.Spec.Width
	tokens := len(hidden) / width
	for first := 0; first < tokens; first += s.batchLength() {
		if err := ctx.Err(); err != nil {
			return err
		}
		end := min(tokens, first+s.batchLength())
		if c != nil && s.whole && s.Observe == nil {
			for len(s.pages[c])*matrix.PagePositions < end {
				s.pages[c] = append(s.pages[c], c.Zeros(s.cardCache().PageBytes()))
			}
			c.spans = append(c.spans, gpu.Span{Pages: s.pages[c], Position: first, Tokens: end - first, Long: s.IsLong(tokens)})
			c.run(s.Model, []*layer{w}, hidden[first*width:end*width], 0, false)
			continue
		}
		p := pass{hidden: hidden[first*width : end*width], spans: s.alone(s.cache, first, end-first, tokens), observe: s.Observe}
		if w.index == s.Spec.Layers-1 {
			p.spans[0].unwanted = min(max(s.From, first), end) - first
		}
		s.forward(w, p)
	}
	return nil
}
