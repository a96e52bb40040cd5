package matrix

import (
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/simd"
)

// Cache holds one head's keys and values as two float matrices in panels: the
// keys with a row for each position, and the values with a column for each.
type Cache struct {
	format       *format
	width        int // of a key or a value
	units        int // that cover the width
	capacity     int // in blocks of panel.Rows positions
	keys, values []byte
}

// NewCache returns an empty cache of type F32 or F16.
func NewCache(t gguf.Type, width int) *Cache {
	return &Cache{format: formats[t], width: width, units: ceilDivide(width, panel.Unit)}
}

// Reserve makes room for the given number of positions, and keeps what is stored.
func (c *Cache) Reserve(positions int) {
	needed, blockBytes := ceilDivide(positions, panel.Rows), c.format.blockBytes
	if needed <= c.capacity {
		return
	}
	capacity := max(needed, c.capacity*3/2)
	keys, values := allocate(capacity*c.units*blockBytes), allocate(capacity*c.units*blockBytes)
	copy(keys, c.keys)
	for unit := range c.units {
		copy(values[unit*capacity*blockBytes:], c.values[unit*c.capacity*blockBytes:][:c.capacity*blockBytes])
	}
	c.capacity, c.keys, c.values = capacity, keys, values
}

// Store sets one position. Calls for different positions may run at once.
func (c *Cache) Store(position int, key, value []float32) {
	if c.format.typ == gguf.F32 {
		for unit := range c.units {
			first, end := unit*panel.Unit, min(c.width, (unit+1)*panel.Unit)
			storeUnit(c, position, unit, key[first:end], value[first:end])
		}
		return
	}
	var halves [2][panel.Unit]uint16
	for unit := range c.units {
		first, end := unit*panel.Unit, min(c.width, (unit+1)*panel.Unit)
		simd.ToHalves(view[byte](halves[0][:]), key[first:end])
		simd.ToHalves(view[byte](halves[1][:]), value[first:end])
		storeUnit(c, position, unit, halves[0][:end-first], halves[1][:end-first])
	}
}

func storeUnit[T any](c *Cache, position, unit int, key, value []T) {
	const blockItems = panel.Rows * panel.Unit
	keys := view[T](c.keys)[(position/panel.Rows*c.units+unit)*blockItems+position%panel.Rows:]
	for i, v := range key {
		keys[i*panel.Rows] = v
	}
	copy(view[T](c.values)[unit*c.capacity*blockItems+position*panel.Rows:], value)
}

// TileTokens returns the number of queries that Attend handles best together.
func (c *Cache) TileTokens() int { return c.format.kernels().tileTokens }

// Attention is one thread's buffers for Attend.
type Attention struct {
	queries              []byte
	scores, out, inverse []float32
}

// Attend computes causal attention for count queries of one head, at most
// TileTokens, from the given position on. The queries lie stride floats apart,
// and so do their outputs. Scores are multiplied by scale.
func (a *Attention) Attend(c *Cache, queries, out []float32, stride, position, count int, scale float32) {
	k := c.format.kernels()
	if k.tilesFor(count) > 0 {
		a.attend(c, k.tile, k.tileTokens, queries, out, stride, position, count, scale)
		return
	}
	for i := range count {
		a.attend(c, k.one, 1, queries[i*stride:], out[i*stride:], stride, position+i, 1, scale)
	}
}

// attend runs a kernel made for the given number of tokens, of which count are
// real. A later position has a weight of exactly 0, so it changes no bit of a sum.
func (a *Attention) attend(c *Cache, kernel product, tokens int, queries, out []float32, stride, position, count int, scale float32) {
	f := c.format
	blocks, tileFloats := ceilDivide(position+count, panel.Rows), tokens*panel.Rows
	a.queries = grow(a.queries, c.units*tokens*f.inputBytes)
	if cap(a.scores) < blocks*tileFloats {
		a.scores = grow(a.scores, c.capacity*tileFloats)
	}
	a.scores, a.out, a.inverse = a.scores[:blocks*tileFloats], grow(a.out, tileFloats), grow(a.inverse, tokens)
	if count < tokens {
		clear(a.queries)
	}
	for token := range count {
		f.prepare(a.queries[token*f.inputBytes:], queries[token*stride:][:c.width], c.units, tokens*f.inputBytes)
	}

	// The scores land as [block][token][32]: the layout of the second product's input.
	for index := range blocks {
		kernel(&c.keys[index*c.units*f.blockBytes], &a.queries[0], c.units, &a.scores[index*tileFloats], panel.Rows)
	}
	for token := range count {
		scores := simd.Runs{Data: a.scores[token*panel.Rows:], Count: blocks, Stride: tileFloats}
		for later := position + token + 1; later < blocks*panel.Rows; later++ {
			scores.Data[later/panel.Rows*tileFloats+later%panel.Rows] = float32(math.Inf(-1))
		}
		a.inverse[token] = 1 / scores.Exponentiate(-scores.Maximum(), scale)
	}
	for unit := range c.units {
		kernel(&c.values[unit*c.capacity*f.blockBytes], &view[byte](a.scores)[0], blocks, &a.out[0], panel.Rows)
		width := min(panel.Rows, c.width-unit*panel.Rows)
		for token := range count {
			simd.Affine(out[token*stride+unit*panel.Rows:][:width], a.out[token*panel.Rows:], 0, a.inverse[token])
		}
	}
}
