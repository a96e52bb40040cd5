package matmul

import (
	"math"
	"unsafe"

	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

// A segment is a fixed run of positions with a softmax of its own. Segments are merged
// in order, so a query's output does not depend on its team or on who computed them.
const (
	segmentPages     = 4
	segmentPositions = segmentPages * PagePositions
)

// partials is what some segments give each query of a team, stride floats apart: the
// sum of the values under weights that are not yet normalized, and at the end of the
// stride, the score whose weight is 1 and the sum of the weights.
type partials struct {
	data   []float32
	stride int
}

const partialTail = cacheLine / 4

func (p partials) of(query int) (sum []float32, largest, weight *float32) {
	all := p.data[query*p.stride:][:p.stride]
	return all[:p.stride-partialTail], &all[p.stride-2], &all[p.stride-1]
}

// merge takes in the next segment, which it changes.
func (p partials) merge(next partials, count int, scale float32) {
	for query := range count {
		sum, largest, weight := p.of(query)
		nextSum, nextLargest, nextWeight := next.of(query)
		if *nextWeight == 0 { // the query sees none of it
			continue
		}
		if *weight == 0 { // or nothing before it
			*largest, *weight = *nextLargest, *nextWeight
			copy(sum, nextSum)
			continue
		}
		factor := float32(math.Exp(-math.Abs(float64((*nextLargest - *largest) * scale))))
		if *nextLargest > *largest {
			simd.Affine(sum, sum, 0, factor)
			*largest, *weight = *nextLargest, *weight*factor+*nextWeight
		} else {
			simd.Affine(nextSum, nextSum, 0, factor)
			*weight += *nextWeight * factor
		}
		simd.Add(sum, nextSum)
	}
}

func (p partials) finish(o *Attention, t *team) {
	for query := range t.count {
		sum, largest, weight := p.of(query)
		if o.Sinks != nil {
			*weight += SinkWeight(o.Sinks[t.head*o.Group+(t.first+query)%o.Group], *largest, o.Scale)
		}
		simd.Affine(o.vector(o.Out, t.span.Cache.value, t, query), sum, 0, 1 / *weight)
	}
}

// SinkWeight returns what a sink adds to a softmax's sum, in which the largest score has the weight 1.
func SinkWeight(sink, largest, scale float32) float32 {
	return float32(math.Exp(float64(sink - float32(largest*scale))))
}

// segmenter is one thread's buffers for attention.
type segmenter struct {
	queries []byte    // as the input of the keys' product
	scores  []float32 // [block][query][panel.Rows], which is the input of the values' product
	sums    []float32
	padded  []float32
	keys    []byte // of one segment of a latent cache
	scales  [panel.Rows]float32

	// These are for compressed attention.
	values, row []byte // the gathered segment, and one row on its way
	writer      CacheWriter
	span        Span
	ranks       []uint64
}

func (w *segmenter) takeQueries(o *Attention, t *team) {
	c, stride := t.span.Cache, t.keys.tokens*t.span.Cache.keys.inputBytes
	w.queries, w.padded = grow(w.queries, c.key.units*stride), grow(w.padded, c.key.units*panel.Unit)
	if t.count < t.keys.tokens {
		clear(w.queries)
	}
	for query := range t.count {
		x := o.vector(o.Queries, c.key, t, query)
		if len(x) < len(w.padded) {
			clear(w.padded[copy(w.padded, x):])
			x = w.padded
		}
		c.keys.prepare(w.queries[query*c.keys.inputBytes:], x, c.key.units, stride)
	}
}

// valuesOf returns a page of the cache, or of the segment that was gathered in its place.
func (w *segmenter) valuesOf(c *Cache, head, page int) []byte {
	if c.gathered {
		return w.values[page%segmentPages*PagePositions*c.rowBytes():]
	}
	return c.valuesOf(head, page)
}

// score multiplies the queries that were taken by some leading blocks of a segment's keys, from the page seen on.
// Each product prefetches the memory of the next, since pages lie anywhere.
func (w *segmenter) score(t *team, segment, seen, blocks int) {
	c, firstPage, tileFloats := t.span.Cache, segment*segmentPages, t.keys.tokens*panel.Rows
	blockBytes, pages := c.key.units*c.keys.blockBytes, ceilDivide(blocks, pageBlocks)
	w.scores = grow(w.scores, segmentPages*pageBlocks*tileFloats)[:blocks*tileFloats]
	clear(w.scores)
	for page := seen; page < pages; page++ {
		var keys, next []byte
		switch {
		case c.latent:
			keys = w.keys[page*pageBlocks*blockBytes:]
			next = keys[panel.Ahead/2:]
		case page+1 < pages:
			keys, next = c.keysOf(t.head, firstPage+page), c.keysOf(t.head, firstPage+page+1)
		default:
			keys, next = c.keysOf(t.head, firstPage+page), c.valuesOf(t.head, firstPage+seen)
		}
		for block := page * pageBlocks; block < min(blocks, (page+1)*pageBlocks); block++ {
			t.keys.run(&keys[block%pageBlocks*blockBytes], &w.queries[0], c.key.units,
				&w.scores[block*tileFloats], panel.Rows, distance(keys, next))
		}
	}
}

// attend computes one segment for the queries that were taken.
func (w *segmenter) attend(o *Attention, t *team, segment int, result partials) {
	c, head, firstPage := t.span.Cache, t.head, segment*segmentPages
	// The pages before the window would add only zeros, and may be gone.
	first, _ := o.sight(t, 0)
	seen := max(0, first/PagePositions-firstPage)
	_, end := o.sight(t, t.count-1)
	positions := end - segment*segmentPositions
	blocks, tileFloats := ceilDivide(min(positions, segmentPositions), panel.Rows), t.keys.tokens*panel.Rows
	pages := ceilDivide(blocks, pageBlocks)
	clear(result.data)
	w.score(t, segment, seen, blocks)
	for query := range t.count {
		_, largest, weight := result.of(query)
		scores := simd.Runs{Data: w.scores[query*panel.Rows:], Count: blocks, Stride: tileFloats}
		first, end := o.sight(t, query)
		*largest, *weight = weigh(scores, first-segment*segmentPositions, end-segment*segmentPositions, o.Scale)
	}
	for page := seen; page < pages; page++ {
		var next []byte
		switch {
		case c.latent: // this segment is in cache since it was transposed
			next = w.valuesOf(c, head, min(firstPage+page+segmentPages, (end-1)/PagePositions))
		case page+1 < pages:
			next = c.valuesOf(head, firstPage+page+1)
		case positions > segmentPositions:
			next = c.keysOf(head, firstPage+segmentPages)
		default:
			next = c.keysOf(min(head+1, c.heads-1), first/PagePositions)
		}
		values := w.valuesOf(c, head, firstPage+page)
		for unit := range c.value.units {
			t.values.run(&values[unit*pageBlocks*c.values.blockBytes],
				&view[byte](w.scores[page*pageBlocks*tileFloats:])[0],
				min(pageBlocks, blocks-page*pageBlocks),
				&result.data[unit*panel.Unit], result.stride, distance(values, next))
		}
	}
}

// weigh turns the scores from first to end into weights, and the rest into exactly 0, which
// changes no bit of a sum. It returns the largest score and the sum of the weights.
func weigh(scores simd.Runs, first, end int, scale float32) (largest, weight float32) {
	count := scores.Count * panel.Rows
	hide := func(from, to int) {
		for i := max(from, 0); i < min(to, count); i++ {
			scores.Data[i/panel.Rows*scores.Stride+i%panel.Rows] = float32(math.Inf(-1))
		}
	}
	hide(0, first)
	hide(end, count)
	if end > 0 && first < count {
		largest = scores.Maximum()
	}
	return largest, scores.Exponentiate(-largest, scale)
}

func distance(from, to []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(to))) - uintptr(unsafe.Pointer(unsafe.SliceData(from))))
}
