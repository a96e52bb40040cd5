package recurrent

import (
	"math"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/model/graph"
)

// poolChannels is how many channels of a Pool a task takes.
const poolChannels = 64

// softmaxSum is one channel's running sum under weights that are not yet normalized. The zero value is empty.
type softmaxSum struct{ largest, weight, sum float32 }

func (s *softmaxSum) add(value, logit float32) {
	switch {
	case s.weight == 0:
		*s = softmaxSum{logit, 1, value}
	case logit > s.largest:
		factor := float32(math.Exp(float64(s.largest - logit)))
		*s = softmaxSum{logit, s.weight*factor + 1, s.sum*factor + value}
	default:
		weight := float32(math.Exp(float64(logit - s.largest)))
		s.weight, s.sum = s.weight+weight, s.sum+weight*value
	}
}

// pool takes some channels, from the given one on, past the span's tokens. A channel's state is the sum of its
// current group, and with Overlap before that the sum of the next.
func (s *Span) pool(op graph.Pool, first int) {
	width, halves := s.Node.Width, op.Halves()
	for channel := first; channel < min(width, first+poolChannels); channel++ {
		var both [2]softmaxSum
		sums := both[:halves]
		for half := 0; half < halves && s.Position > 0; half++ {
			from := s.state[3*(channel*halves+half):]
			sums[half] = softmaxSum{from[0], from[1], from[2]}
		}
		for token := range s.Tokens {
			place := (s.Position + token) % op.Ratio
			for half := range sums {
				at := (token*halves+half)*width + channel
				sums[half].add(s.Inputs[0][at], s.Inputs[1][at]+s.Bias[(place*halves+half)*width+channel])
			}
			var mean float32
			if place == op.Ratio-1 {
				mean = sums[halves-1].sum / sums[halves-1].weight
				both = [2]softmaxSum{1: both[0]}
			}
			if s.Out != nil {
				s.Out[token*width+channel] = mean
			}
		}
		for half, sum := range sums {
			to := s.next[3*(channel*halves+half):]
			to[0], to[1], to[2] = sum.largest, sum.weight, sum.sum
		}
	}
}

// PoolGradient sets the gradients at the Inputs of a span that is a whole sequence, from that at its Out.
func PoolGradient(pool *parallel.Pool, s Span, atValues, atLogits, atOut []float32) {
	op, width := s.Node.Op.(graph.Pool), s.Node.Width
	halves := op.Halves()
	clear(atValues)
	clear(atLogits)
	pool.Run(s.Tokens/op.Ratio, func(_, group int) {
		last := (group+1)*op.Ratio - 1
		first := last + 1 - halves*op.Ratio
		for channel := range width {
			// member returns where a token's share lies in the inputs, and its logit.
			member := func(token int) (at int, logit float32) {
				column := (token-first)/op.Ratio*width + channel
				at = token*halves*width + column
				return at, s.Inputs[1][at] + s.Bias[token%op.Ratio*halves*width+column]
			}
			var sum softmaxSum
			for token := max(first, 0); token <= last; token++ {
				at, logit := member(token)
				sum.add(s.Inputs[0][at], logit)
			}
			for token := max(first, 0); token <= last; token++ {
				at, logit := member(token)
				atValues[at] = atOut[last*width+channel] * float32(math.Exp(float64(logit-sum.largest))) / sum.weight
				atLogits[at] = atValues[at] * (s.Inputs[0][at] - sum.sum/sum.weight)
			}
		}
	})
}
