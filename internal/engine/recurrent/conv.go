package recurrent

import (
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// convChannels is how many channels a task takes. It is whole vectors, so the cut changes no bit.
const convChannels = 512

// convolve takes some channels, from the given one on, past the span's tokens.
func (s *Span) convolve(op graph.Conv, first int) {
	width, before := s.Node.Width, op.Taps-1
	count := min(convChannels, width-first)
	rowOf := func(x []float32, row int) []float32 { return x[row*width+first:][:count] }
	state := s.state
	if s.Position == 0 {
		state = s.next
		for row := range before {
			clear(rowOf(state, row))
		}
	}
	input := func(token int) []float32 {
		if token < 0 {
			return rowOf(state, before+token)
		}
		return rowOf(s.Inputs[0], token)
	}
	for token := 0; token < s.Tokens && s.Out != nil; token++ {
		out := rowOf(s.Out, token)
		if s.Weights.Bias == nil {
			clear(out)
		} else {
			copy(out, s.Weights.Bias[first:])
		}
		for tap := range op.Taps {
			simd.MultiplyAdd(out, input(token-before+tap), rowOf(s.Weights.Taps, tap))
		}
	}
	for row := range before {
		copy(rowOf(s.next, row), input(s.Tokens-before+row))
	}
}

// ConvGradient sets atInput from atOutput, for a Conv over a whole sequence.
func ConvGradient(pool *parallel.Pool, n *graph.Node, w *weights.Recurrence, atInput, atOutput []float32) {
	const tokensPerTask = 16
	taps, width := n.Op.(graph.Conv).Taps, n.Width
	tokens := len(atOutput) / width
	pool.Ranges(tokens, tokensPerTask, func(_, first, end int) {
		for token := first; token < end; token++ {
			g := atInput[token*width:][:width]
			clear(g)
			for later := range min(taps, tokens-token) {
				simd.MultiplyAdd(g, atOutput[(token+later)*width:], w.Taps[(taps-1-later)*width:])
			}
		}
	})
}
