package matmul

import (
	"encoding/binary"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

// transposeKeys gives the worker the keys of a latent cache in one segment, for the positions from first to end.
// They are the bytes that a cache with keys of their own would hold.
func (w *segmenter) transposeKeys(c *Cache, head, segment, first, end int) {
	blockBytes := c.key.units * c.keys.blockBytes
	w.keys = grow(w.keys, segmentPages*pageBlocks*blockBytes)
	start := segment * segmentPositions
	first, end = max(first/PagePositions*PagePositions, start), min(end, start+segmentPositions)
	for ; first < end; first += PagePositions {
		values, keys := w.valuesOf(c, head, first/PagePositions), w.keys[(first-start)/panel.Rows*blockBytes:]
		for unit := range c.key.units {
			for block := range min(pageBlocks, ceilDivide(end-first, panel.Rows)) {
				w.transposeBlock(c.keys, keys[block*blockBytes+unit*c.keys.blockBytes:],
					values[(unit*pageBlocks+block)*c.values.blockBytes:])
			}
		}
	}
}

func (w *segmenter) transposeBlock(f *format, keys, values []byte) {
	switch f.typ {
	case gguf.F32:
		simd.TransposeWords(keys, values, panel.Unit, 4*panel.Unit, 0)
	case gguf.F16:
		simd.TransposeHalves(keys, values, panel.Unit, 2*panel.Unit)
	default:
		simd.TransposeWords(keys[f.layout.CodesAt:], values, panel.Steps, panel.ScaledColumnBytes, codeBias)
		columns := (*[panel.Rows * panel.ScaledColumnBytes / 4]float32)(view[float32](values))
		for row := range w.scales {
			w.scales[row] = columns[row*panel.ScaledColumnBytes/4+panel.Steps]
		}
		simd.ToHalves(keys, w.scales[:])
	}
}

// DoubledBytes is PageBytes for the layout in which a latent cache had keys and values apart.
func (c *Cache) DoubledBytes() int { return c.doubled().PageBytes() }

func (c *Cache) doubled() *Cache { return NewCache(c.keys.typ, c.heads, c.key.width, c.value.width) }

// FromDoubled fills a latent cache's share of a page from that layout.
func (c *Cache) FromDoubled(share, doubled []byte) {
	old := c.doubled()
	old.Borrow([][]byte{doubled}, 0)
	whole := c.value.width / panel.Unit // the units that the values have all of
	for head := range c.heads {
		values, keys := share[head*c.headBytes:], old.keysOf(head, 0)
		copy(values, old.valuesOf(head, 0)[:whole*pageBlocks*c.values.blockBytes])
		for unit := whole; unit < c.key.units; unit++ {
			for position := range PagePositions {
				block := keys[(position/panel.Rows*c.key.units+unit)*c.keys.blockBytes:]
				c.keys.loadRow(c.column(values, unit, position), block, position%panel.Rows)
			}
		}
	}
}

// loadRow is the inverse of storeRow.
func (f *format) loadRow(encoded, src []byte, row int) {
	switch f.typ {
	case gguf.F32:
		gather(view[uint32](encoded), view[uint32](src)[row:], 0)
	case gguf.F16:
		gather(view[uint16](encoded), view[uint16](src)[row:], 0)
	default:
		scale := simd.FromHalf(binary.LittleEndian.Uint16(src[2*row:]))
		binary.LittleEndian.PutUint32(encoded[f.layout.InputScaleAt:], math.Float32bits(scale))
		gather(view[uint32](encoded)[:panel.Steps], view[uint32](src[f.layout.CodesAt:])[row:], codeBias)
	}
}

func gather[T uint16 | uint32](dst, src []T, flip T) {
	for i := range dst {
		dst[i] = src[i*panel.Rows] ^ flip
	}
}
