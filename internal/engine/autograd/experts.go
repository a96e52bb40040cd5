package autograd

import (
	"math"
	"sort"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// throughCombine takes in the experts' last product too. The routing's weights come in after its
// transpose, which then also gives their own gradient, so the product itself need not be computed again.
// A Route's gradient is that of each pair's weight.
func (t *Tape) throughCombine(n *graph.Node) {
	down, route := n.Inputs[0], n.Inputs[1]
	input := down.Inputs[0]
	g := t.take(n)
	atOutput, atInput := t.bufferFor(down), t.bufferFor(input)
	t.Routing.Dispatch(atOutput, g, n.Width)
	t.release(g)
	t.multiplyTransposed(down, atOutput, atInput, false)
	atWeights, stack := t.buffer(len(t.Routing.Tokens)), t.pass.Weights.Of(down).Matrices
	t.eachRow(atInput, input.Width, func(_ int, slopes []float32, pair int) {
		output, weight := atOutput[pair*n.Width:][:n.Width], t.Routing.PairWeights[pair]
		atWeights[pair] = simd.Dot(t.Value(input)[pair*input.Width:][:input.Width], slopes)
		if stack[0].Bias != nil {
			expert := sort.SearchInts(t.Routing.Starts[:len(stack)], pair+1) - 1
			atWeights[pair] += simd.Dot(output, stack[expert].Bias)
		}
		simd.Affine(slopes, slopes, 0, weight)
		simd.Affine(output, output, 0, weight)
	})
	t.show(down, atOutput)
	t.showFactors(down, atOutput)
	t.release(atOutput)
	t.accumulate(input, atInput)
	t.gradients[route.ID] = atWeights
}

func (t *Tape) throughDispatch(n *graph.Node) {
	g := t.take(n)
	r := &t.Routing
	t.eachRow(t.soFar(n.Inputs[0]), n.Width, func(_ int, sum []float32, token int) {
		for _, pair := range r.Pairs[token*r.Used:][:r.Used] {
			simd.Add(sum, g[int(pair)*n.Width:])
		}
	})
	t.release(g)
}

// throughRoute goes through the weights alone: which experts are chosen has no gradient.
func (t *Tape) throughRoute(n *graph.Node) {
	atWeights := t.take(n)
	atLogits := t.bufferFor(n)
	r, scaled := &t.Routing, t.pass.Weights.Of(n).Scales != nil
	t.eachRow(atLogits, r.Count, func(_ int, logits []float32, token int) {
		first, end := token*r.Used, (token+1)*r.Used
		scores := t.Value(n)[token*r.Count:][:r.Count]
		var chosen float32 // the sum of the chosen experts' scores
		var shared float32 // what comes back through the sum that the weights are divided by
		for i := first; i < end && r.Normalized; i++ {
			shared += r.Weights[i] * atWeights[r.Pairs[i]] / r.Scale
			chosen += scores[r.Chosen[i]]
		}
		// First comes the gradient at the logarithms of the scores.
		clear(logits)
		var total float32
		for i := first; i < end; i++ {
			slope := r.Weights[i] * (atWeights[r.Pairs[i]] - shared)
			if scaled && r.Normalized { // an expert's own factor has no part in that sum
				share := scores[r.Chosen[i]] / chosen * r.Scale
				slope = r.Weights[i]*atWeights[r.Pairs[i]] - share*shared
			}
			logits[r.Chosen[i]] += slope // a table may name an expert twice
			total += slope
		}
		for expert, score := range scores {
			switch {
			case r.Sigmoid:
				logits[expert] *= 1 - score
			case r.SqrtSoftplus:
				softplus := max(float64(score)*float64(score), math.SmallestNonzeroFloat32)
				logits[expert] *= float32(-math.Expm1(-softplus) / (2 * softplus))
			default:
				logits[expert] -= score * total
			}
		}
	})
	t.release(atWeights)
	t.accumulate(n.Inputs[0], atLogits)
}
