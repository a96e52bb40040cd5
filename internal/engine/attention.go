package engine

import (
	"math"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// newCache returns one block's cache.
func (m *Model) newCache() []*matrix.Cache {
	heads := make([]*matrix.Cache, m.Spec.KVHeads)
	for head := range heads {
		heads[head] = matrix.NewCache(m.cacheType, m.Spec.HeadWidth)
	}
	return heads
}

// remember normalizes and rotates the queries and keys, and stores keys and values.
func (m *Model) remember(w *layer, p pass, tokens int) {
	const tokensPerTask = 128
	b, spec := &m.buffers, m.Spec
	width, group := spec.HeadWidth, spec.Heads/spec.KVHeads
	m.rotary.reserve(p.position + tokens)
	for _, cache := range p.cache {
		cache.Reserve(p.position + tokens)
	}
	prepare := func(x []float32, n norm, token int) {
		if n.weight != nil {
			m.normalize(x, x, n)
		}
		m.rotary.rotate(x, p.position+token)
	}
	m.pool.Run(spec.KVHeads*((tokens+tokensPerTask-1)/tokensPerTask), func(_, task int) {
		head, first := task%spec.KVHeads, task/spec.KVHeads*tokensPerTask
		for token := first; token < min(tokens, first+tokensPerTask); token++ {
			at := (token*spec.KVHeads + head) * width
			for member := range group {
				prepare(b.queries[at*group+member*width:][:width], w.queryNorm, token)
			}
			prepare(b.keys[at:][:width], w.keyNorm, token)
			p.cache[head].Store(p.position+token, b.keys[at:], b.values[at:])
		}
	})
}

// attend returns the attention outputs of the pass's wanted tokens.
func (m *Model) attend(p pass, tokens int) []float32 {
	b, spec := &m.buffers, m.Spec
	stride, group := spec.Heads*spec.HeadWidth, spec.Heads/spec.KVHeads
	scale := float32(1 / math.Sqrt(float64(spec.HeadWidth)))
	b.attended = matrix.Grow(b.attended, tokens*stride)
	queries, tile := b.queries[p.unwanted*stride:], p.cache[0].TileTokens()
	tiles := (tokens + tile - 1) / tile
	m.pool.Run(spec.Heads*tiles, func(worker, task int) {
		head, first := task/tiles, task%tiles*tile
		at := first*stride + head*spec.HeadWidth
		b.attention[worker].Attend(p.cache[head/group], queries[at:], b.attended[at:], stride,
			p.position+p.unwanted+first, min(tile, tokens-first), scale)
	})
	return b.attended
}

// rotary keeps the rotary embedding's cosines and sines for the positions seen so far.
type rotary struct {
	kind        model.RopeKind
	frequencies []float32
	magnitude   float32
	width       int       // of one position's share of a table
	cos, sin    []float32 // in the form that package simd takes for the kind
}

func newRotary(rope model.Rope, factors []float32) rotary {
	r := rotary{kind: rope.Kind, width: rope.Width}
	if rope.Kind != model.RopeNone {
		r.frequencies, r.magnitude = rope.Frequencies(factors)
	}
	if rope.Kind == model.RopeHalves {
		r.width /= 2
	}
	return r
}

func (r *rotary) reserve(positions int) {
	if r.kind == model.RopeNone {
		return
	}
	for position := len(r.cos) / r.width; position < positions; position++ {
		for _, frequency := range r.frequencies {
			// The angle is rounded to float32, as it was in training.
			sin, cos := math.Sincos(float64(float32(position) * frequency))
			s, c := float32(sin)*r.magnitude, float32(cos)*r.magnitude
			if r.kind == model.RopeAdjacent {
				r.cos, r.sin = append(r.cos, c), append(r.sin, -s)
			}
			r.cos, r.sin = append(r.cos, c), append(r.sin, s)
		}
	}
}

func (r *rotary) rotate(head []float32, position int) {
	switch at := position * r.width; r.kind {
	case model.RopeAdjacent:
		simd.RotateAdjacent(head[:r.width], r.cos[at:], r.sin[at:])
	case model.RopeHalves:
		simd.RotateHalves(head[:r.width], head[r.width:], r.cos[at:], r.sin[at:])
	}
}
