package engine

import (
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// expertGradients have a row for each pair, but for the logits.
type expertGradients struct {
	gated, raised, activated, inputs []float32
	weights                          []float32
	logits                           []float32 // [tokens][Count]
}

// throughExperts adds the experts' and the router's share to the gradient at their input,
// given g, that at their sum. Which experts are chosen has no gradient.
func (b *backward) throughExperts(w *layer, chunk int, g []float32) {
	d, r, e := &b.gradients.experts, &b.buffers.routing, w.experts
	width, inner := b.Spec.Width, b.Spec.Experts.FeedForward
	b.route(w, b.gradients.middle)
	b.batchTokens(e.gates, b.gradients.middle, &d.gated)
	b.batchTokens(e.ups, b.gradients.middle, &d.raised)
	b.runBatches(w.feedForwardNorm)

	// The weights come in after the transposed product, which also gives their own gradient.
	outputs := r.gather(g, width)
	b.multiplyPairs(e.downs, backwards, outputs, &d.activated, false)
	d.weights = matrix.Grow(d.weights, len(r.tokens))
	b.pool.Run(len(r.tokens), func(worker, pair int) {
		activations, slopes, output := b.row(worker, inner), d.activated[pair*inner:][:inner], outputs[pair*width:][:width]
		copy(activations, d.gated[pair*inner:])
		nonlinearities[b.Spec.Activation](activations)
		simd.Multiply(activations, d.raised[pair*inner:])
		d.weights[pair] = simd.Dot(activations, slopes)
		simd.Affine(slopes, slopes, 0, r.pairWeights[pair])
		simd.Affine(output, output, 0, r.pairWeights[pair])
	})
	b.throughActivation(d.activated, d.gated, d.raised, inner)
	b.recordPairs(chunk, e.downs, outputs)
	b.recordPairs(chunk, e.gates, d.gated)
	b.recordPairs(chunk, e.ups, d.activated)

	b.multiplyPairs(e.gates, backwards, d.gated, &d.inputs, false)
	b.multiplyPairs(e.ups, backwards, d.activated, &d.inputs, true)
	d.logits = matrix.Grow(d.logits, len(r.scores))
	b.eachRow(b.gradients.input, width, func(row []float32, offset int) {
		token := offset / width
		for _, pair := range r.pairs[token*r.Used:][:r.Used] {
			simd.Add(row, d.inputs[int(pair)*width:])
		}
		r.throughChoice(token, d.weights, d.logits[token*r.Count:][:r.Count])
	})
	b.multiplier.Multiply(d.logits, matrix.Product{Matrix: e.router.transposed, Out: b.gradients.input, Add: true})
}

func (b *backward) recordPairs(chunk int, maps []*linear, g []float32) {
	r, width := &b.buffers.routing, maps[0].matrix.Rows
	squares := make([]float32, len(r.pairs)/r.Used)
	for pair, token := range r.tokens {
		row := g[pair*width:][:width]
		squares[token] += simd.Dot(row, row)
	}
	b.results[chunk].Outputs[maps[0].name] = squares
}

// throughChoice sets the gradient at one token's logits, given that at each pair's weight.
func (r *routing) throughChoice(token int, atWeights, logits []float32) {
	first, end := token*r.Used, (token+1)*r.Used
	var shared float32 // what comes back through the sum that the weights are divided by
	for i := first; i < end && r.Normalized; i++ {
		shared += r.weights[i] * atWeights[r.pairs[i]] / r.Scale
	}
	// First the gradient at the logarithms of the scores.
	clear(logits)
	var total float32
	for i := first; i < end; i++ {
		logits[r.chosen[i]] = r.weights[i] * (atWeights[r.pairs[i]] - shared)
		total += logits[r.chosen[i]]
	}
	for expert, score := range r.scores[token*r.Count:][:r.Count] {
		if r.Sigmoid {
			logits[expert] *= 1 - score
		} else {
			logits[expert] -= score * total
		}
	}
}
