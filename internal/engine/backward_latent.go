package engine

import "github.com/zenlm/zq/internal/matrix"

type latentGradients struct{ attended, raisedKeys, queries, lowQueries []float32 }

// throughLatent takes the gradient at the output matrix's input to that at the attention's.
func (b *backward) throughLatent(w *layer, chunk int) {
	d, own, spec, l := &b.gradients, &b.gradients.latent, b.Spec, b.Spec.Latent
	squares, heads := b.results[chunk].Outputs, len(d.input)/l.ValueWidth
	keyName, valueName := w.latent.keys[0].name, w.latent.values[0].name

	squares[valueName] = b.measure(chunk, valueName, d.input, spec.Heads*l.ValueWidth)
	own.attended = matrix.Grow(own.attended, heads*l.Rank)
	b.multiplyHeads(w.latent.values, backwards, d.input, l.ValueWidth, own.attended, l.Rank)
	b.throughAttention(w, own.attended)

	own.raisedKeys, own.queries = matrix.Grow(own.raisedKeys, heads*l.Rank), matrix.Grow(own.queries, heads*l.KeyWidth)
	for head := range heads {
		g := d.queries[head*spec.HeadWidth:][:spec.HeadWidth]
		copy(own.raisedKeys[head*l.Rank:], g[:l.Rank])
		copy(own.queries[(head+1)*l.KeyWidth-spec.Rope.Width:], g[l.Rank:])
	}
	squares[keyName] = b.measure(chunk, keyName, own.raisedKeys, spec.Heads*l.Rank)
	b.multiplyHeads(w.latent.keys, backwards, own.raisedKeys, l.Rank, own.queries, l.KeyWidth)

	first := own.queries
	if w.latent.query != nil {
		b.pull(chunk, &own.lowQueries, applied{w.latent.query, own.queries})
		b.throughNorm(own.lowQueries, b.buffers.latent.lowQueries, w.latent.queryNorm)
		first = own.lowQueries
	}
	b.pull(chunk, &d.input, applied{w.query, first}, applied{w.key, d.keys})
}
