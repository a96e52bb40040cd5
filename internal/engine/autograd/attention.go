package autograd

import (
	"math"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// attentionTiles is one thread's buffers for the gradients of one head.
type attentionTiles struct {
	queries, keys, values, dOut     tiled // [tokens][HeadWidth]
	queriesT, keysT, valuesT, dOutT tiled // their transposes
	dQueries, dKeys, dValues        tiled
	weights                         tiled // of one tile of queries, [queries][keys]
	// Single tiles.
	start, dScores, dScoresT tiled

	// As in matmul.Attention.
	window int
	whole  bool
	images softtoken.Layout // whose tokens may see each other
	sink   []float32        // the head's one, or nil
	compressedRows
}

// compressedRows are keys that come before those of the tokens.
type compressedRows struct {
	rows    int
	seesRow func(token, row int) bool
}

// sight returns the key of the first of some tokens that one sees, and that after the last.
func (a *attentionTiles) sight(token, tokens int) (first, end int) {
	first, end = matmul.Sight(token, tokens, a.window, a.whole)
	for _, p := range a.images.Within(token, token+1) {
		if p.Image.Together {
			end = min(p.End(), tokens)
		}
	}
	return a.rows + first, a.rows + end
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
	a.dKeys.reset(a.keys.rows, units)
	a.dValues.reset(a.keys.rows, valueUnits)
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
		scores := simd.Runs{Data: a.weights.data[row*tileSide:], Count: keys, Stride: tileFloats}
		token := query*tileSide + row
		first, end := a.sight(token, len(means))
		for _, hidden := range [][2]int{{0, first}, {end, keys * tileSide}} {
			for key := hidden[0]; key < hidden[1]; key++ {
				if key >= a.rows || !a.seesRow(token, key) {
					scores.Run(key / tileSide)[key%tileSide] = float32(math.Inf(-1))
				}
			}
		}
		largest := scores.Maximum()
		sum := scores.Exponentiate(-largest, scale)
		if a.sink != nil {
			sum += matmul.SinkWeight(a.sink[0], largest, scale)
		}
		inverse := 1 / sum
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

// attention is the values of one Attention, and each query head's share of their gradients.
type attention struct {
	graph.Attention
	queries, keys, values, out  []float32
	atOut, sinks                []float32
	atQueries, atKeys, atValues []float32
	// valueStride is the distance between two heads' values, and between their gradients.
	valueStride int
	compressedRows
}

func (t *Tape) throughAttention(n *graph.Node, op graph.Attention) {
	queries, keys := n.Inputs[0], n.Inputs[1]
	a := attention{Attention: op, queries: t.Value(queries), keys: t.Value(keys), out: t.Value(n), atOut: t.take(n)}
	a.values, a.valueStride = a.keys, op.KeyWidth
	if len(n.Inputs) > 2 {
		a.values, a.valueStride = t.Value(n.Inputs[2]), op.ValueWidth
	}
	a.atQueries, a.atKeys = t.bufferFor(queries), t.bufferFor(queries)
	a.atValues = t.buffer(t.tokens * op.Heads * a.valueStride)
	a.sinks = t.pass.Weights.Of(n).Sinks
	plainMask := (!op.Bidirectional || op.Window == 0) && (!op.WholeImages || len(t.pass.Layout) == 0)
	if t.pass.Queue != nil && a.valueStride == op.KeyWidth && a.sinks == nil && plainMask {
		t.pass.Queue.Differentiate(gpu.Gradients{
			Cache:   gpu.Cache{Heads: op.KVHeads, Group: op.Group(), KeyWidth: op.KeyWidth, ValueWidth: op.ValueWidth},
			Queries: a.queries, Keys: a.keys, Values: a.values, Out: a.out, AtOut: a.atOut,
			AtQueries: a.atQueries, AtKeys: a.atKeys, AtValues: a.atValues,
			Scale: op.Scale, Window: op.Window, Bidirectional: op.Bidirectional,
		})
	} else {
		t.Pool.Run(op.Heads, func(thread, head int) { t.throughHead(&a, thread, head) })
	}

	atKeys := t.soFar(keys)
	atValues := atKeys
	if len(n.Inputs) > 2 {
		atValues = t.soFar(n.Inputs[2])
	}
	t.eachRow(atKeys, op.KeyWidth, func(_ int, key []float32, shared int) {
		value := atValues[shared*a.valueStride:][:op.ValueWidth]
		for head := shared * op.Group(); head < (shared+1)*op.Group(); head++ {
			simd.Add(key, a.atKeys[head*op.KeyWidth:])
			simd.Add(value, a.atValues[head*a.valueStride:])
		}
	})
	t.accumulate(queries, a.atQueries)
	t.release(a.atOut)
	t.release(a.atKeys)
	t.release(a.atValues)
}

// throughHead sets one query head's share of the gradients.
func (t *Tape) throughHead(a *attention, thread, head int) {
	tiles, shared := &t.tiles[thread], head/a.Group()
	queryStride, outStride := a.Heads*a.KeyWidth, a.Heads*a.ValueWidth
	tiles.window, tiles.whole, tiles.sink = a.Window, a.Bidirectional, nil
	tiles.compressedRows, tiles.images = a.compressedRows, nil
	if a.WholeImages {
		tiles.images = t.pass.Layout
	}
	keys := a.rows + t.tokens
	if a.sinks != nil {
		tiles.sink = a.sinks[head:]
	}
	tiles.queries.load(a.queries[head*a.KeyWidth:], t.tokens, a.KeyWidth, queryStride)
	tiles.keys.load(a.keys[shared*a.KeyWidth:], keys, a.KeyWidth, a.KVHeads*a.KeyWidth)
	tiles.values.load(a.values[shared*a.valueStride:], keys, a.ValueWidth, a.KVHeads*a.valueStride)
	tiles.dOut.load(a.atOut[head*a.ValueWidth:], t.tokens, a.ValueWidth, outStride)
	means := t.Scratch(thread, t.tokens)
	for token := range means {
		at := token*outStride + head*a.ValueWidth
		means[token] = simd.Dot(a.atOut[at:][:a.ValueWidth], a.out[at:])
	}
	tiles.differentiate(means, a.Scale)
	tiles.dQueries.store(a.atQueries[head*a.KeyWidth:], t.tokens, a.KeyWidth, queryStride)
	tiles.dKeys.store(a.atKeys[head*a.KeyWidth:], keys, a.KeyWidth, queryStride)
	tiles.dValues.store(a.atValues[head*a.valueStride:], keys, a.ValueWidth, a.Heads*a.valueStride)
}
