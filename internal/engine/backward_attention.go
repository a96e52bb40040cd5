package engine

import (
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// A tile is the square that simd.AddProduct makes.
const (
	tileSide   = simd.RunWidth
	tileFloats = tileSide * tileSide
)

var identityTile = func() (tile [tileFloats]float32) {
	for i := range tileSide {
		tile[i*tileSide+i] = 1
	}
	return tile
}()

// transposeTile is a product with the identity: exact for finite values, and on
// the vector kernels faster than moving them one by one.
func transposeTile(dst, src []float32) {
	clear(dst[:tileFloats])
	simd.AddProduct(dst, src[:tileFloats], identityTile[:], 1)
}

func tilesFor(count int) int { return (count + tileSide - 1) / tileSide }

// tiled is a matrix as a grid of tiles, padded with zeros.
type tiled struct {
	data          []float32 // [column of tiles][row][tileSide]
	rows, columns int       // in tiles
}

func (t *tiled) reset(rows, columns int) {
	t.rows, t.columns, t.data = rows, columns, matrix.Grow(t.data, rows*columns*tileFloats)
	clear(t.data)
}

func (t *tiled) tile(row, column int) []float32 {
	return t.data[(column*t.rows+row)*tileFloats:][:tileFloats]
}

// strip returns one column of tiles.
func (t *tiled) strip(column int) []float32 {
	return t.data[column*t.rows*tileFloats:][:t.rows*tileFloats]
}

// load takes rows that lie stride floats apart.
func (t *tiled) load(x []float32, rows, width, stride int) {
	t.reset(tilesFor(rows), tilesFor(width))
	for column := range t.columns {
		strip, count := t.strip(column), min(tileSide, width-column*tileSide)
		for row := range rows {
			copy(strip[row*tileSide:], x[row*stride+column*tileSide:][:count])
		}
	}
}

// store is the inverse of load.
func (t *tiled) store(x []float32, rows, width, stride int) {
	for column := range t.columns {
		strip, count := t.strip(column), min(tileSide, width-column*tileSide)
		for row := range rows {
			copy(x[row*stride+column*tileSide:][:count], strip[row*tileSide:])
		}
	}
}

func (t *tiled) transpose(from *tiled) {
	t.reset(from.columns, from.rows)
	for row := range t.rows {
		for column := range t.columns {
			transposeTile(t.tile(row, column), from.tile(column, row))
		}
	}
}

// attentionTiles is one thread's buffers for the gradients of one head.
type attentionTiles struct {
	queries, keys, values, dOut     tiled // [tokens][HeadWidth]
	queriesT, keysT, valuesT, dOutT tiled // their transposes
	dQueries, dKeys, dValues        tiled
	weights                         tiled // of one tile of queries, [queries][keys]
	// Single tiles.
	start, dScores, dScoresT tiled
}

// differentiate fills dQueries, dKeys and dValues, given queries, keys, values and
// dOut. means is [tokens]: the gradient at a query's output times that output,
// which is the mean, under its softmax, of the gradients at its weights.
func (a *attentionTiles) differentiate(means []float32, scale float32) {
	blocks, units := a.queries.rows, a.queries.columns
	a.queriesT.transpose(&a.queries)
	a.keysT.transpose(&a.keys)
	a.valuesT.transpose(&a.values)
	for _, t := range []*tiled{&a.dQueries, &a.dKeys, &a.dValues} {
		t.reset(blocks, units)
	}
	a.dOutT.reset(units, 1)
	a.dScores.reset(1, 1)
	a.dScoresT.reset(1, 1)
	dScores, dScoresT := a.dScores.data, a.dScoresT.data
	for query := range blocks {
		a.weigh(query, means[query*tileSide:], scale)
		for key := range query + 1 {
			weights := a.weights.tile(0, key)
			copy(dScores, a.start.data)
			simd.AddProduct(dScores, a.dOutT.data, a.valuesT.strip(key), 1)
			simd.Multiply(dScores, weights)
			transposeTile(dScoresT, dScores)
			for unit := range units {
				simd.AddProduct(a.dValues.tile(key, unit), weights, a.dOut.tile(query, unit), 1)
				simd.AddProduct(a.dKeys.tile(key, unit), dScores, a.queries.tile(query, unit), scale)
				simd.AddProduct(a.dQueries.tile(query, unit), dScoresT, a.keys.tile(key, unit), scale)
			}
		}
	}
}

// weigh sets weights, dOutT and start for one tile of queries. The weights are
// left unnormalized: their sums divide dOut and the means, which are smaller. A
// row of padding has a dOut of zero, so it adds nothing to any gradient.
func (a *attentionTiles) weigh(query int, means []float32, scale float32) {
	a.weights.reset(1, query+1)
	for key := range query + 1 {
		simd.AddProduct(a.weights.tile(0, key), a.queriesT.strip(query), a.keysT.strip(key), 1)
	}
	a.start.reset(1, 1)
	for row := range min(tileSide, len(means)) {
		scores := simd.Runs{Data: a.weights.data[row*tileSide:], Count: query + 1, Stride: tileFloats}
		later := scores.Run(query)[row+1:]
		for i := range later {
			later[i] = float32(math.Inf(-1))
		}
		inverse := 1 / scores.Exponentiate(-scores.Maximum(), scale)
		start := a.start.data[row*tileSide:][:tileSide]
		simd.Affine(start, start, -means[row], inverse)
		for unit := range a.dOut.columns {
			run := a.dOut.tile(query, unit)[row*tileSide:][:tileSide]
			simd.Affine(run, run, 0, inverse)
		}
	}
	for unit := range a.dOut.columns {
		transposeTile(a.dOutT.tile(unit, 0), a.dOut.tile(query, unit))
	}
}

// prepareAttention follows the forward sweep, which has filled the rotary tables.
func (b *backward) prepareAttention() {
	// Unrounded even for a quantized model, or the means would not fit the weights.
	b.cache = b.newCache(gguf.F32, 1)
	// The transpose of a rotation turns the other way.
	b.unrotary = b.rotary
	b.unrotary.sin = slices.Clone(b.rotary.sin)
	simd.Affine(b.unrotary.sin, b.unrotary.sin, 0, -1)
}

// throughAttention takes g, the gradient at the output matrix's input, and sets
// those at the outputs of the query, key and value matrices.
func (b *backward) throughAttention(w *layer, g []float32) {
	f, d, spec := &b.buffers, &b.gradients, b.Spec
	width, group := spec.HeadWidth, spec.Heads/spec.KVHeads
	stride, sharedStride := spec.Heads*width, spec.KVHeads*width
	tokens, scale := len(g)/stride, float32(1/math.Sqrt(float64(width)))
	d.queries, d.headKeys, d.headValues = matrix.Grow(d.queries, len(g)), matrix.Grow(d.headKeys, len(g)), matrix.Grow(d.headValues, len(g))
	b.pool.Run(spec.Heads, func(worker, head int) {
		a, at, shared := &b.scratch[worker].attention, head*width, head/group*width
		a.queries.load(f.queries[at:], tokens, width, stride)
		a.keys.load(f.keys[shared:], tokens, width, sharedStride)
		a.values.load(f.values[shared:], tokens, width, sharedStride)
		a.dOut.load(g[at:], tokens, width, stride)
		means := b.row(worker, tokens)
		for token := range means {
			means[token] = simd.Dot(g[token*stride+at:][:width], f.attended[token*stride+at:])
		}
		a.differentiate(means, scale)
		a.dQueries.store(d.queries[at:], tokens, width, stride)
		a.dKeys.store(d.headKeys[at:], tokens, width, stride)
		a.dValues.store(d.headValues[at:], tokens, width, stride)
	})

	d.keys, d.values = matrix.Grow(d.keys, tokens*sharedStride), matrix.Grow(d.values, tokens*sharedStride)
	b.eachRow(d.keys, sharedStride, func(_ []float32, offset int) {
		token := offset / sharedStride
		for at := offset; at < offset+sharedStride; at += width {
			key, value := d.keys[at:][:width], d.values[at:][:width]
			clear(key)
			clear(value)
			for member := at * group; member < (at+width)*group; member += width {
				simd.Add(key, d.headKeys[member:])
				simd.Add(value, d.headValues[member:])
				b.unrotary.rotate(d.queries[member:][:width], token)
			}
			b.unrotary.rotate(key, token)
		}
	})
	if w.queryNorm.weight != nil {
		b.throughNorm(d.queries, d.rawQueries, w.queryNorm)
	}
	if w.keyNorm.weight != nil {
		b.throughNorm(d.keys, d.rawKeys, w.keyNorm)
	}
}
