package matrix

import (
	"math"
	"unsafe"

	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/simd"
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
		sum, _, weight := p.of(query)
		simd.Affine(o.vector(o.Out, t, query), sum, 0, 1 / *weight)
	}
}

// segmenter is one thread's buffers for attention.
type segmenter struct {
	queries []byte    // as the input of the keys' product
	scores  []float32 // [block][query][panel.Rows], which is the input of the values' product
	sums    []float32
	padded  []float32
}

func (w *segmenter) takeQueries(o *Attention, t *team) {
	c, stride := t.span.Cache, t.keys.tokens*t.span.Cache.keys.inputBytes
	w.queries, w.padded = grow(w.queries, c.units*stride), grow(w.padded, c.units*panel.Unit)
	if t.count < t.keys.tokens {
		clear(w.queries)
	}
	for query := range t.count {
		x := o.vector(o.Queries, t, query)
		if len(x) < len(w.padded) {
			clear(w.padded[copy(w.padded, x):])
			x = w.padded
		}
		c.keys.prepare(w.queries[query*c.keys.inputBytes:], x, c.units, stride)
	}
}

// attend computes one segment for the queries that were taken. Each product prefetches
// the memory of the next, since pages lie anywhere.
func (w *segmenter) attend(o *Attention, t *team, segment int, result partials) {
	c, head, firstPage := t.span.Cache, o.FirstHead+t.head, segment*segmentPages
	positions := o.end(t, t.count-1) - segment*segmentPositions
	blocks, tileFloats := ceilDivide(min(positions, segmentPositions), panel.Rows), t.keys.tokens*panel.Rows
	pages := ceilDivide(blocks, pageBlocks)
	w.scores = grow(w.scores, segmentPages*pageBlocks*tileFloats)[:blocks*tileFloats]
	clear(w.scores)
	clear(result.data)

	for page := range pages {
		keys, next := c.keysOf(head, firstPage+page), c.valuesOf(head, firstPage)
		if page+1 < pages {
			next = c.keysOf(head, firstPage+page+1)
		}
		for block := page * pageBlocks; block < min(blocks, (page+1)*pageBlocks); block++ {
			t.keys.run(&keys[block%pageBlocks*c.units*c.keys.blockBytes], &w.queries[0], c.units, &w.scores[block*tileFloats], panel.Rows, distance(keys, next))
		}
	}
	for query := range t.count {
		_, largest, weight := result.of(query)
		scores := simd.Runs{Data: w.scores[query*panel.Rows:], Count: blocks, Stride: tileFloats}
		*largest, *weight = weigh(scores, o.end(t, query)-segment*segmentPositions, o.Scale)
	}
	for page := range pages {
		values, next := c.valuesOf(head, firstPage+page), c.keysOf(min(head+1, c.heads-1), 0)
		if page+1 < pages {
			next = c.valuesOf(head, firstPage+page+1)
		} else if positions > segmentPositions {
			next = c.keysOf(head, firstPage+segmentPages)
		}
		for unit := range c.units {
			t.values.run(&values[unit*pageBlocks*c.values.blockBytes], &view[byte](w.scores[page*pageBlocks*tileFloats:])[0],
				min(pageBlocks, blocks-page*pageBlocks), &result.data[unit*panel.Unit], result.stride, distance(values, next))
		}
	}
}

// weigh turns the first seen scores into weights, and the rest into exactly 0, which
// changes no bit of a sum. It returns the largest score and the sum of the weights.
func weigh(scores simd.Runs, seen int, scale float32) (largest, weight float32) {
	for later := max(seen, 0); later < scores.Count*panel.Rows; later++ {
		scores.Data[later/panel.Rows*scores.Stride+later%panel.Rows] = float32(math.Inf(-1))
	}
	if seen > 0 {
		largest = scores.Maximum()
	}
	return largest, scores.Exponentiate(-largest, scale)
}

func distance(from, to []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(to))) - uintptr(unsafe.Pointer(unsafe.SliceData(from))))
}
