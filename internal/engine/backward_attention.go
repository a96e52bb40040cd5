package engine

import (
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// attentionTiles is one thread's buffers for the gradients of one head.
type attentionTiles struct {
	queries, keys, values, dOut     tiled // [tokens][HeadWidth]
	queriesT, keysT, valuesT, dOutT tiled // their transposes
	dQueries, dKeys, dValues        tiled
	weights                         tiled // of one tile of queries, [queries][keys]
	// Single tiles.
	start, dScores, dScoresT tiled

	// As in matrix.Attention.
	window int
	whole  bool
}

// sight returns the first of some tokens that one sees, and that after the last.
func (a *attentionTiles) sight(token, tokens int) (first, end int) {
	if end = min(token+1, tokens); a.whole {
		end = tokens
	}
	if a.window > 0 {
		first = max(0, end-a.window)
	}
	return first, end
}

// differentiate fills dQueries, dKeys and dValues, given queries, keys, values and
// dOut. means is [tokens]: the gradient at a query's output times that output,
// which is the mean, under its softmax, of the gradients at its weights.
func (a *attentionTiles) differentiate(means []float32, scale float32) {
	blocks, units, valueUnits := a.queries.rows, a.queries.columns, a.values.columns
	a.queriesT.transpose(&a.queries)
	a.keysT.transpose(&a.keys)
	a.valuesT.transpose(&a.values)
	a.dQueries.reset(blocks, units)
	a.dKeys.reset(blocks, units)
	a.dValues.reset(blocks, valueUnits)
	a.dOutT.reset(valueUnits, 1)
	a.dScores.reset(1, 1)
	a.dScoresT.reset(1, 1)
	dScores, dScoresT := a.dScores.data, a.dScoresT.data
	for query := range blocks {
		_, end := a.sight((query+1)*tileSide-1, len(means))
		a.weigh(query, tilesFor(end), means, scale)
		for key := range tilesFor(end) {
			weights := a.weights.tile(0, key)
			copy(dScores, a.start.data)
			simd.AddProduct(dScores, a.dOutT.data, a.valuesT.strip(key), 1)
			simd.Multiply(dScores, weights)
			transposeTile(dScoresT, dScores)
			for unit := range valueUnits {
				simd.AddProduct(a.dValues.tile(key, unit), weights, a.dOut.tile(query, unit), 1)
			}
			for unit := range units {
				simd.AddProduct(a.dKeys.tile(key, unit), dScores, a.queries.tile(query, unit), scale)
				simd.AddProduct(a.dQueries.tile(query, unit), dScoresT, a.keys.tile(key, unit), scale)
			}
		}
	}
}

// weigh sets weights, dOutT and start for one tile of queries. The weights are
// left unnormalized: their sums divide dOut and the means, which are smaller. A
// row of padding has a dOut of zero, so it adds nothing to any gradient.
func (a *attentionTiles) weigh(query, keys int, means []float32, scale float32) {
	a.weights.reset(1, keys)
	for key := range keys {
		simd.AddProduct(a.weights.tile(0, key), a.queriesT.strip(query), a.keysT.strip(key), 1)
	}
	a.start.reset(1, 1)
	for row := range min(tileSide, len(means)-query*tileSide) {
		scores, token := simd.Runs{Data: a.weights.data[row*tileSide:], Count: keys, Stride: tileFloats}, query*tileSide+row
		first, end := a.sight(token, len(means))
		for _, hidden := range [][2]int{{0, first}, {end, keys * tileSide}} {
			for key := hidden[0]; key < hidden[1]; key++ {
				scores.Run(key / tileSide)[key%tileSide] = float32(math.Inf(-1))
			}
		}
		inverse := 1 / scores.Exponentiate(-scores.Maximum(), scale)
		start := a.start.data[row*tileSide:][:tileSide]
		simd.Affine(start, start, -means[token], inverse)
		for unit := range a.dOut.columns {
			run := a.dOut.tile(query, unit)[row*tileSide:][:tileSide]
			simd.Affine(run, run, 0, inverse)
		}
	}
	for unit := range a.dOut.columns {
		transposeTile(a.dOutT.tile(unit, 0), a.dOut.tile(query, unit))
	}
}

func (b *backward) prepareAttention(chunks [][]int32) {
	for _, tokens := range chunks {
		for block := range b.Spec.Layers {
			b.rotaries.of(b.Spec.Window.HasOwnRope(block), b.IsLong(len(tokens))).reserve(len(tokens))
		}
	}
	// Unrounded even for a quantized model, or the means would not fit the weights.
	b.cache = b.newCache(gguf.F32, 1)
	// The transpose of a rotation turns the other way.
	b.unrotaries = b.rotaries
	for i := range b.unrotaries {
		r := &b.unrotaries[i]
		r.sin = slices.Clone(r.sin)
		simd.Affine(r.sin, r.sin, 0, -1)
	}
}

// throughAttention takes g, the gradient at the heads' outputs, and sets those at the
// queries, keys and values before their norms. A latent key's includes its value's.
func (b *backward) throughAttention(w *layer, g []float32) {
	f, d, spec := &b.buffers, &b.gradients, b.Spec
	width, valueWidth, group := spec.HeadWidth, spec.ValueWidth(), spec.Heads/spec.KVHeads
	stride, sharedStride, tokens := spec.Heads*width, spec.KVHeads*width, len(g)/(spec.Heads*valueWidth)
	d.queries, d.headKeys, d.headValues = matrix.Grow(d.queries, tokens*stride), matrix.Grow(d.headKeys, tokens*stride), matrix.Grow(d.headValues, tokens*stride)
	if c := b.cardOf(w.index, false); c != nil {
		c.Differentiate(gpu.Gradients{
			Cache: b.cardCache(), Queries: f.queries, Keys: f.keys, Values: b.values(), Out: f.attended, AtOut: g,
			AtQueries: d.queries, AtKeys: d.headKeys, AtValues: d.headValues, Scale: spec.ScoreScale(), Window: b.window(w), Whole: spec.Encoder,
		})
	} else {
		b.pool.Run(spec.Heads, func(worker, head int) { b.throughOneHead(w, g, worker, head) })
	}

	unrotary := b.unrotaries.of(spec.Window.HasOwnRope(w.index), b.IsLong(tokens))
	d.keys, d.values = matrix.Grow(d.keys, tokens*sharedStride), matrix.Grow(d.values, tokens*sharedStride)
	b.eachRow(d.keys, sharedStride, func(_ []float32, offset int) {
		token := offset / sharedStride
		for at := offset; at < offset+sharedStride; at += width {
			key, value := d.keys[at:][:width], d.values[at:][:valueWidth]
			if w.latent != nil {
				value = key[:valueWidth]
			}
			clear(key)
			clear(value)
			for member := at * group; member < (at+width)*group; member += width {
				simd.Add(key, d.headKeys[member:])
				simd.Add(value, d.headValues[member:])
				unrotary.rotate(d.queries[member:][:width], token)
			}
			unrotary.rotate(key, token)
		}
	})
	b.throughNorm(d.queries, d.rawQueries, w.queryNorm)
	if w.keyNorm != nil {
		b.throughNormAtStart(d.keys, d.rawKeys, w.keyNorm, width)
	}
}

// throughOneHead sets one query head's share of the gradients.
func (b *backward) throughOneHead(w *layer, g []float32, worker, head int) {
	f, d, spec, a := &b.buffers, &b.gradients, b.Spec, &b.scratch[worker].attention
	width, valueWidth, group := spec.HeadWidth, spec.ValueWidth(), spec.Heads/spec.KVHeads
	stride, valueStride, sharedStride := spec.Heads*width, spec.Heads*valueWidth, spec.KVHeads*width
	tokens, at, valueAt, shared := len(g)/valueStride, head*width, head*valueWidth, head/group*width
	a.window, a.whole = b.window(w), spec.Encoder
	a.queries.load(f.queries[at:], tokens, width, stride)
	a.keys.load(f.keys[shared:], tokens, width, sharedStride)
	a.values.load(b.values()[shared:], tokens, valueWidth, sharedStride)
	a.dOut.load(g[valueAt:], tokens, valueWidth, valueStride)
	means := b.row(worker, tokens)
	for token := range means {
		means[token] = simd.Dot(g[token*valueStride+valueAt:][:valueWidth], f.attended[token*valueStride+valueAt:])
	}
	a.differentiate(means, spec.ScoreScale())
	a.dQueries.store(d.queries[at:], tokens, width, stride)
	a.dKeys.store(d.headKeys[at:], tokens, width, stride)
	a.dValues.store(d.headValues[at:], tokens, valueWidth, stride)
}
