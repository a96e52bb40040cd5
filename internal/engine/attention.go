package engine

import (
	"cmp"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix"
)

// newCache returns a cache for some blocks of one sequence.
func (m *Model) newCache(t gguf.Type, layers int) *matrix.Cache {
	return matrix.NewCache(t, layers*m.Spec.KVHeads, m.Spec.HeadWidth, m.Spec.ValueWidth())
}

// remembering is the round that normalizes and rotates queries and keys, and stores
// keys and values.
type remembering struct {
	*Model
	firstHead int
	pieces    []piece
	writers   []matrix.CacheWriter // for each thread
}

// piece is part of a span, which begins at a token of the pass.
type piece struct {
	matrix.Span
	token   int
	rotary  *rotary
	weights *layer
}

func (m *Model) remember(w *layer, p pass) {
	r, token := &m.buffers.remembering, 0
	r.Model, r.firstHead, r.pieces = m, p.layer*m.Spec.KVHeads, r.pieces[:0]
	for _, s := range p.spans {
		end, rotary := s.Position+s.Tokens, m.rotaries.of(m.Spec.Window.HasOwnRope(w.index), s.long)
		rotary.reserve(end)
		s.Cache.Reserve(end)
		for position := s.Position; position < end; {
			count := min(end-position, matrix.PagePositions-position%matrix.PagePositions)
			r.pieces = append(r.pieces, piece{matrix.Span{Cache: s.Cache, Position: position, Tokens: count}, token, rotary, cmp.Or(s.weights, w)})
			position, token = position+count, token+count
		}
	}
	m.pool.Do(len(r.pieces)*m.Spec.KVHeads, r)
	clear(r.pieces) // so that the block can be freed
}

func (r *remembering) Task(worker, index int) {
	b, spec := &r.buffers, r.Spec
	p, head := r.pieces[index/spec.KVHeads], index%spec.KVHeads
	width, group := spec.HeadWidth, spec.Heads/spec.KVHeads
	values := r.values()
	for i := range p.Tokens {
		at := ((p.token+i)*spec.KVHeads + head) * width
		for member := range group {
			place(b.queries[at*group+member*width:][:width], p.weights.queryNorm, p.rotary, p.Position+i)
		}
		place(b.keys[at:][:width], p.weights.keyNorm, p.rotary, p.Position+i)
		r.writers[worker].Store(p.Cache, r.firstHead+head, p.Position+i, b.keys[at:], values[at:])
	}
}

// values returns the buffer in which each head's value lies where its key does in that of keys.
func (m *Model) values() []float32 {
	if m.Spec.Latent.Rank > 0 {
		return m.buffers.keys
	}
	return m.buffers.values
}

// place gives one head's query or key its norm and its position.
func place(x []float32, n *norm, r *rotary, position int) {
	if n != nil {
		n.Normalize(x[:len(n.weight)], x[:len(n.weight)])
	}
	r.rotate(x, position)
}

// window returns how many positions a token sees in a block, or 0 for all.
func (m *Model) window(w *layer) int {
	if m.Spec.Window.Slides(w.index) {
		return m.Spec.Window.Size
	}
	return 0
}

// attend returns the attention outputs of the pass's wanted tokens.
func (m *Model) attend(w *layer, p pass) []float32 {
	b, spec := &m.buffers, m.Spec
	b.spans = b.spans[:0]
	for _, s := range p.spans {
		b.spans = append(b.spans, matrix.Span{Cache: s.Cache, Position: s.Position + s.unwanted, Tokens: s.Tokens - s.unwanted})
	}
	queries := p.gather(b.queries, spec.Heads*spec.HeadWidth)
	b.attended = matrix.Grow(b.attended, len(queries)/spec.HeadWidth*spec.ValueWidth())
	m.attender.Attend(matrix.Attention{
		Queries: queries, Out: b.attended, Spans: b.spans, FirstHead: p.layer * spec.KVHeads, Heads: spec.KVHeads,
		Group: spec.Heads / spec.KVHeads, Scale: spec.ScoreScale(), Window: m.window(w), Whole: spec.Encoder,
	})
	return b.attended
}
