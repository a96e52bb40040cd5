package recurrent

import (
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

const (
	// runTokens is how many tokens pass one strip of a state before the next strip has its turn.
	runTokens = 16
	// lengthEpsilon is added to the squared length of a key or a query, as in transformers.
	lengthEpsilon = 1e-6
	// leastDecay keeps a state's numbers from becoming subnormal, which is a hundred times slower.
	leastDecay = 0x1p-60
)

// gates is what one token does to one head, besides its vectors.
type gates struct {
	decay, rate float32
	// keyScale and queryScale give those their lengths.
	keyScale, queryScale float32
}

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

func softplus(x float32) float64 {
	return max(float64(x), 0) + math.Log1p(math.Exp(-math.Abs(float64(x))))
}

func inverseLength(x []float32) float32 {
	return float32(1 / math.Sqrt(float64(simd.Dot(x, x)+lengthEpsilon)))
}

// vectors returns a head's part of one token's row, in the first input or in its gradient.
func (s *Span) vectors(x []float32, op *graph.Scan, token, head int) (query, key, value []float32) {
	row, shared := x[token*s.Node.Inputs[0].Width:], op.KeyHead(head)*op.KeyWidth
	return row[op.Queries+shared:][:op.KeyWidth], row[op.Keys+shared:][:op.KeyWidth],
		row[op.Values+head*op.ValueWidth:][:op.ValueWidth]
}

func (s *Span) gates(op *graph.Scan, token, head int) gates {
	at := token*op.Heads + head
	step := softplus(s.Inputs[1][at] + s.Weights.Bias[head])
	g := gates{float32(math.Exp(float64(s.Weights.Decay[head]) * step)), float32(step), 1, 1}
	if g.decay < leastDecay {
		g.decay = 0
	}
	if op.Delta {
		query, key, _ := s.vectors(s.Inputs[0], op, token, head)
		g.rate, g.keyScale = sigmoid(s.Inputs[2][at]), inverseLength(key)
		g.queryScale = inverseLength(query) / float32(math.Sqrt(float64(op.KeyWidth)))
	}
	return g
}

// factors takes the scales of the key and the query into the kernel's scalars, so that neither is copied.
func (s *Span) factors(op *graph.Scan, token, head int) simd.ScanFactors {
	g := s.gates(op, token, head)
	f := simd.ScanFactors{Decay: g.decay, Rate: g.rate * g.keyScale, Gain: g.queryScale}
	if op.Delta {
		f.Erase = f.Rate * g.decay * g.keyScale
	}
	if s.Weights.Skip != nil {
		f.Skip = s.Weights.Skip[head]
	}
	return f
}

// scan takes one head past the span's tokens.
func (s *Span) scan(op graph.Scan, head int) {
	size := simd.ScanSize(op.KeyWidth, op.ValueWidth)
	state, next := s.state[head*size:][:size], s.next[head*size:][:size]
	if s.Position == 0 {
		clear(next)
		state = next
	}
	var factors [runTokens]simd.ScanFactors
	var unwanted [simd.ScanStrip]float32
	for first := 0; first < s.Tokens; first += runTokens {
		run := factors[:min(runTokens, s.Tokens-first)]
		for i := range run {
			run[i] = s.factors(&op, first+i, head)
		}
		for column := 0; column < op.ValueWidth; column += simd.ScanStrip {
			from, to := state[column*op.KeyWidth:], next[column*op.KeyWidth:]
			for i, f := range run {
				query, key, value := s.vectors(s.Inputs[0], &op, first+i, head)
				out := unwanted[:]
				if s.Out != nil {
					out = s.Out[(first+i)*s.Node.Width+head*op.ValueWidth+column:]
				}
				simd.Scan(out, to, from, query, key, value[column:min(len(value), column+simd.ScanStrip)], f)
				from = to
			}
		}
		state = next
	}
}
