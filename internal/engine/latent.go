package engine

import "github.com/zenlm/zq/internal/matrix"

// latent is the weights that only latent attention has: see model.Latent. The layer's key
// matrix makes the vector that all heads share, and its keyNorm covers the Rank values.
type latent struct {
	queryNorm    *norm     // on the output of the layer's query matrix, and
	query        *linear   // after it; both are nil if that makes the queries itself
	keys, values []*linear // for each head
}

type latentBuffers struct {
	lowQueries []float32 // [tokens][QueryRank]
	queries    []float32 // [tokens][Heads][KeyWidth]
	values     []float32 // [tokens][Heads][ValueWidth]
}

// latentNorm has the epsilon that DeepSeek's code fixes, whatever the config says.
func (l *loader) latentNorm(name string) *norm {
	n := l.norm(name)
	if n != nil {
		n.epsilon = 1e-6
	}
	return n
}

// ownQueries fills the buffer of keys, and returns the queries at the heads' own width.
func (m *Model) ownQueries(w *layer, hidden []float32, observe Observer) []float32 {
	b, tokens := &m.buffers, len(hidden)/m.Spec.Width
	first := &b.latent.queries
	if w.latent.query != nil {
		first = &b.latent.lowQueries
	}
	m.multiplier.MultiplyNormalized(hidden, w.attentionNorm.normalizer(), w.query.into(first, tokens), w.key.into(&b.keys, tokens))
	if w.latent.query != nil {
		m.show(observe, w, QueryUp, *first)
		m.multiplier.MultiplyNormalized(*first, w.latent.queryNorm, w.latent.query.into(&b.latent.queries, tokens))
	}
	return b.latent.queries
}

// projectLatent fills the buffers of queries and keys. A key begins with its value.
func (m *Model) projectLatent(w *layer, hidden []float32, observe Observer) {
	b, spec := &m.buffers, m.Spec
	own, ownWidth := m.ownQueries(w, hidden, observe), spec.Latent.KeyWidth
	m.show(observe, w, KeyUp, own)
	heads := len(own) / ownWidth
	b.queries = matrix.Grow(b.queries, heads*spec.HeadWidth)
	m.multiplyHeads(w.latent.keys, forwards, own, ownWidth, b.queries, spec.HeadWidth)
	for head := range heads {
		copy(b.queries[head*spec.HeadWidth+spec.Latent.Rank:][:spec.Rope.Width], own[(head+1)*ownWidth-spec.Rope.Width:])
	}
}

// raiseValues brings each head's result out of the shared space.
func (m *Model) raiseValues(w *latent, attended []float32) []float32 {
	b, l := &m.buffers.latent, m.Spec.Latent
	b.values = matrix.Grow(b.values, len(attended)/l.Rank*l.ValueWidth)
	m.multiplyHeads(w.values, forwards, attended, l.Rank, b.values, l.ValueWidth)
	return b.values
}

// direction picks a map's matrix, or its transpose.
type direction func(*linear) *matrix.Matrix

func forwards(l *linear) *matrix.Matrix  { return l.matrix }
func backwards(l *linear) *matrix.Matrix { return l.transposed }

// multiplyHeads takes the start of each head of x, which is [tokens][heads][width], through
// its own map, and into the start of its place in out.
func (m *Model) multiplyHeads(maps []*linear, way direction, x []float32, width int, out []float32, outWidth int) {
	b, heads := &m.buffers, len(maps)
	if len(x) == 0 {
		return
	}
	for head, l := range maps {
		b.batches = append(b.batches, matrix.Batch{
			Product: matrix.Product{Matrix: way(l), Out: out[head*outWidth:], Stride: heads * outWidth},
			Tokens:  len(x) / (heads * width), X: x[head*width:], XStride: heads * width,
		})
	}
	m.runBatches(nil)
}

func (m *Model) runBatches(n *norm) {
	b := &m.buffers
	m.multiplier.MultiplyBatches(n.normalizer(), b.batches)
	clear(b.batches) // so that the matrices can be freed
	b.batches = b.batches[:0]
}
