package engine

import (
	"context"
	"fmt"
	"math"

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
	width := m.Spec.Width
	states := make([][]float32, len(chunks))
	for i, tokens := range chunks {
		states[i] = matrix.Grow(nil, len(tokens)*width)
		if err := m.embed(tokens, 0, states[i]); err != nil {
			return nil, err
		}
	}
	cache := m.newCache(m.CacheType, 1)
	for index := range m.Spec.Layers {
		w, err := (&loader{model: m, repacker: o.repacker, apart: m.splits() && o.Observe == nil}).layer(index)
		if err != nil {
			return nil, err
		}
		for i, hidden := range states {
			if o.Entering != nil {
				o.Entering(index, i, hidden)
			}
			for first := 0; first < len(chunks[i]); first += m.batchLength() {
				if err := ctx.Err(); err != nil {
					return nil, err
				}
				end := min(len(chunks[i]), first+m.batchLength())
				p := pass{hidden: hidden[first*width : end*width], spans: m.alone(cache, first, end-first, len(chunks[i])), observe: o.Observe}
				if index == m.Spec.Layers-1 {
					p.spans[0].unwanted = min(max(o.From, first), end) - first
				}
				m.forward(w, p)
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
