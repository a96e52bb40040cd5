package matmul

import (
	"encoding/binary"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

const (
	// PagePositions is how many positions a page of a Cache holds.
	PagePositions = 64
	pageBlocks    = PagePositions / panel.Rows
)

// CacheTypes are those that a Cache can store.
var CacheTypes = []gguf.Type{gguf.F32, gguf.F16, gguf.Q8_0}

// Cache is one sequence's KV cache, for some heads, in pages. In a page each
// head has two matrices in panels: the keys, with a row for each position, as
// [block][unit]; and then the values, with a column for each, as [unit][block].
//
// In a latent cache a key begins with its value, and is stored once, as the values are.
// Attention transposes it as it goes.
type Cache struct {
	keys, values *format
	key, value   vector
	latent       bool
	// A page has headBytes for each head, of which the first keyBytes are keys.
	heads, keyBytes, headBytes int
	pages                      [][]byte
	offset                     int // of its heads in a page

	// These are for NewCompressedCache, whose rows attention first gathers into pages of its own.
	gathered bool
	ratio    int
	index    *Cache
}

// vector is the size of a key or a value. The units cover the width.
type vector struct{ width, units int }

func vectorOf(width int) vector { return vector{width, ceilDivide(width, panel.Unit)} }

// unit returns the part of x that lies in one unit.
func (v vector) unit(x []float32, unit int) []float32 {
	return x[unit*panel.Unit : min(v.width, (unit+1)*panel.Unit)]
}

// NewCache returns an empty cache of one of CacheTypes.
func NewCache(t gguf.Type, heads, keyWidth, valueWidth int) *Cache {
	c := &Cache{
		keys: formats[t], values: formats[t], heads: heads,
		key: vectorOf(keyWidth), value: vectorOf(valueWidth),
	}
	if t == gguf.Q8_0 { // a value's blocks run across the rows of its panel
		c.values = formats[gguf.I8]
	}
	c.keyBytes = pageBlocks * c.key.units * c.keys.blockBytes
	c.headBytes = c.keyBytes + pageBlocks*c.value.units*c.values.blockBytes
	return c
}

// NewLatentCache is NewCache for values that are the start of their keys.
func NewLatentCache(t gguf.Type, heads, keyWidth, valueWidth int) *Cache {
	c := NewCache(t, heads, keyWidth, valueWidth)
	c.latent, c.keyBytes = true, 0
	c.headBytes = pageBlocks * c.key.units * c.values.blockBytes
	return c
}

// Reserve makes room for the given number of positions.
func (c *Cache) Reserve(positions int) {
	for len(c.pages)*PagePositions < positions {
		c.pages = append(c.pages, Allocate(c.heads*c.headBytes))
	}
}

// PageLayout must change with any change to what a page's bytes mean, or to the arithmetic that fills them.
// Latent pages that have their vectors twice are told apart by the version of their file.
const PageLayout = 1

// PageBytes returns the size of a page.
func (c *Cache) PageBytes() int { return c.heads * c.headBytes }

// Borrow makes the cache use the given pages, which come from Allocate, in place of its own.
// Its share of each begins at an offset, after the PageBytes of other caches.
func (c *Cache) Borrow(pages [][]byte, offset int) { c.pages, c.offset = pages, offset }

func (c *Cache) head(head, page int) []byte {
	return c.pages[page][c.offset+head*c.headBytes:][:c.headBytes]
}

func (c *Cache) keysOf(head, page int) []byte   { return c.head(head, page)[:c.keyBytes] }
func (c *Cache) valuesOf(head, page int) []byte { return c.head(head, page)[c.keyBytes:] }

// column returns one unit of one position, in a page's values.
func (c *Cache) column(values []byte, unit, position int) []byte {
	size := c.values.blockBytes / panel.Unit
	return values[(unit*PagePositions+position%PagePositions)*size:][:size]
}

// CacheWriter is one thread's buffers for storing keys and values.
type CacheWriter struct {
	values  [panel.Unit]float32
	encoded [4 * panel.Unit]byte
}

// Store sets one position of one head. Other writers may set others at the same time.
func (w *CacheWriter) Store(c *Cache, head, position int, key, value []float32) {
	page, block, lane := position/PagePositions, position%PagePositions/panel.Rows, position%panel.Rows
	keys, values := c.keysOf(head, page), c.valuesOf(head, page)
	if c.latent {
		w.storeColumns(c, values, position, c.key, key)
		return
	}
	w.storeColumns(c, values, position, c.value, value)
	for unit := range c.key.units {
		encoded := w.encode(c.keys, c.key.unit(key, unit))
		c.keys.storeRow(keys[(block*c.key.units+unit)*c.keys.blockBytes:], lane, encoded)
	}
}

func (w *CacheWriter) storeColumns(c *Cache, values []byte, position int, v vector, x []float32) {
	for unit := range v.units {
		copy(c.column(values, unit, position), w.encode(c.keys, v.unit(x, unit)))
	}
}

// encode returns up to a unit of values, padded with zeros, in a cache's type. For Q8_0
// that is an input block, which begins as a column of type I8 does.
func (w *CacheWriter) encode(f *format, x []float32) []byte {
	if len(x) < panel.Unit {
		clear(w.values[copy(w.values[:], x):])
		x = w.values[:]
	}
	switch f.typ {
	case gguf.F32:
		return view[byte](x)
	case gguf.F16:
		simd.ToHalves(w.encoded[:], x)
	default:
		f.prepare(w.encoded[:], x, 1, 0)
	}
	return w.encoded[:]
}

// storeRow sets one row of a block from what encode made.
func (f *format) storeRow(dst []byte, row int, encoded []byte) {
	switch f.typ {
	case gguf.F32:
		scatter(view[uint32](dst)[row:], view[uint32](encoded)[:panel.Unit], 0)
	case gguf.F16:
		scatter(view[uint16](dst)[row:], view[uint16](encoded)[:panel.Unit], 0)
	default:
		scale := math.Float32frombits(binary.LittleEndian.Uint32(encoded[f.layout.InputScaleAt:]))
		binary.LittleEndian.PutUint16(dst[2*row:], simd.ToHalf(scale))
		scatter(view[uint32](dst[f.layout.CodesAt:])[row:], view[uint32](encoded)[:panel.Steps], codeBias)
	}
}

// codeBias is the Bias of Q8_0's layout, in each byte.
const codeBias = 0x80808080

func scatter[T uint16 | uint32](dst, src []T, flip T) {
	for i, v := range src {
		dst[i*panel.Rows] = v ^ flip
	}
}
