package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// NewCompressedCache returns a cache that has a row for each ratio positions, or none for a ratio of 0. With an
// indexWidth, each row also has a key for the indexer. A row is its columns one after another.
//
// The ratio divides PagePositions, or is a multiple of that and has no indexer. A row then lies in equal parts in the
// pages of the group after its own, since those of its own group may be shared by the time that it is known.
func NewCompressedCache(t gguf.Type, width, indexWidth, ratio int) *Cache {
	c := NewLatentCache(t, 1, width, width)
	c.ratio, c.gathered, c.headBytes = ratio, true, 0
	if ratio > 0 {
		c.headBytes = PagePositions * c.rowBytes() / ratio
	}
	if indexWidth > 0 {
		c.index = NewCompressedCache(t, indexWidth, 0, ratio)
		c.headBytes += c.index.headBytes
	}
	return c
}

func (c *Cache) rowBytes() int { return c.key.units * c.values.blockBytes / panel.Unit }

// row returns the bytes of one that lies in a single page.
func (c *Cache) row(index int) []byte {
	perPage := PagePositions / c.ratio
	return c.head(0, index/perPage)[index%perPage*c.rowBytes():][:c.rowBytes()]
}

// lendToIndex lets the indexer's cache find its rows, which follow the others in each page.
func (c *Cache) lendToIndex() {
	if c.index != nil {
		c.index.Borrow(c.pages, c.offset+c.headBytes-c.index.headBytes)
	}
}

// Compressed is some tokens of one sequence, with all that they may see.
type Compressed struct {
	Span
	// Unwanted leading tokens get no meaningful output.
	Unwanted int
	// These have a row for each token of the span. Those of Rows and Keys count only at the end of a group.
	Vectors, Rows, Keys []float32
	// Recent has the vectors of the window before the span, each at its position modulo the window.
	// Newest is the last row before the span.
	Recent, Newest []float32
}

// vectorAt returns that of a position in the span, or in the window before it.
func (s *Compressed) vectorAt(position, window int) []float32 {
	if position < s.Position {
		return s.Recent[position%window*s.Cache.key.width:]
	}
	return s.Vectors[(position-s.Position)*s.Cache.key.width:]
}

// freshRow returns a row that the span makes, or else the last before it.
func (s *Compressed) freshRow(index int) []float32 {
	if token := (index+1)*s.Cache.ratio - 1 - s.Position; token >= 0 {
		return s.Rows[token*s.Cache.key.width:]
	}
	return s.Newest
}

// storeRows writes what belongs to the pages at the span's positions.
func (w *segmenter) storeRows(s *Compressed) {
	c := s.Cache
	for token := 0; token < s.Tokens && c.ratio > 0; token++ {
		position := s.Position + token
		group := position / c.ratio
		switch {
		case c.ratio <= PagePositions && (position+1)%c.ratio == 0:
			w.writer.encodeRow(c, c.row(group), s.freshRow(group))
			if c.index != nil {
				w.writer.encodeRow(c.index, c.index.row(group), s.Keys[token*c.index.key.width:])
			}
		case c.ratio > PagePositions && position%PagePositions == 0 && group > 0:
			w.row = grow(w.row, c.rowBytes())
			w.writer.encodeRow(c, w.row, s.freshRow(group-1))
			copy(c.head(0, position/PagePositions), w.row[position%c.ratio/PagePositions*c.headBytes:])
		}
	}
}

func (w *CacheWriter) encodeRow(c *Cache, row []byte, x []float32) {
	size := len(row) / c.key.units
	for unit := range c.key.units {
		copy(row[unit*size:][:size], w.encode(c.keys, c.key.unit(x, unit)))
	}
}

// beginGathering makes room for a segment with some positions, as pages of a latent cache.
func (w *segmenter) beginGathering(c *Cache, count int) {
	w.values = grow(w.values, segmentPositions*c.rowBytes())
	// The rest of the last block has weights of 0, which would not cancel a stale NaN.
	for place := count; place%panel.Rows != 0; place++ {
		for unit := range c.key.units {
			clear(c.column(w.valuesOf(c, 0, place/PagePositions), unit, place))
		}
	}
}

// gatherRow puts a stored row at some place in the segment.
func (w *segmenter) gatherRow(c *Cache, place, index int) {
	row := w.row[:0]
	if c.ratio <= PagePositions {
		row = c.row(index)
	} else {
		for part := range c.ratio / PagePositions {
			row = append(row, c.head(0, (index+1)*c.ratio/PagePositions+part)...)
		}
		w.row = row
	}
	values := w.valuesOf(c, 0, place/PagePositions)
	for unit := range c.key.units {
		row = row[copy(c.column(values, unit, place), row):]
	}
}

// gatherVector is gatherRow for one in floats, which is rounded as a stored one is.
func (w *segmenter) gatherVector(c *Cache, place int, x []float32) {
	w.writer.storeColumns(c, w.valuesOf(c, 0, place/PagePositions), place, c.key, x)
}
