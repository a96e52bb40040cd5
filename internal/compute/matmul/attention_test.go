package matmul

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

// attentionCase is one head of keys and values, which is the second in its cache.
type attentionCase struct {
	typ                     gguf.Type
	positions, width, group int
	queries, keys, values   []float32
	window                  int
}

const testScale = 0.3

func newAttentionCase(random *rand.Rand, typ gguf.Type, positions, width, group int) attentionCase {
	return attentionCase{
		typ, positions, width, group,
		simdtest.Bell(random, positions*group*width),
		simdtest.Bell(random, positions*width), simdtest.Bell(random, positions*width), 0,
	}
}

// run returns the outputs from a position on, computed batch tokens at a time.
func (c attentionCase) run(pool *parallel.Pool, from, batch int) []float32 {
	var w CacheWriter
	a, cache := NewAttender(pool), NewCache(c.typ, 1, c.width, c.width)
	out, stride := make([]float32, len(c.queries)), c.group*c.width
	var pages [][]byte
	for len(pages)*PagePositions < c.positions {
		pages = append(pages, Allocate(2*cache.PageBytes()))
	}
	cache.Borrow(pages, cache.PageBytes()) // another block's share comes first
	stored := 0
	for first := from; first < c.positions; first += batch {
		end := min(c.positions, first+batch)
		for ; stored < end; stored++ {
			w.Store(cache, 0, stored, c.keys[stored*c.width:], c.values[stored*c.width:])
		}
		spans := []Span{
			{Cache: cache, Position: first, Tokens: (end - first) / 2},
			{Cache: cache, Position: (first + end) / 2, Tokens: (end - first + 1) / 2},
		}
		a.Attend(Attention{
			Queries: c.queries[first*stride:], Out: out[first*stride:], Spans: spans,
			Heads: 1, Group: c.group, Scale: testScale, Window: c.window,
		})
	}
	return out[from*stride:]
}

func (c attentionCase) byDefinition(from int) (out []float64) {
	for query := from * c.group; query < c.positions*c.group; query++ {
		sum, total := make([]float64, c.width), 0.0
		for p := range query/c.group + 1 {
			if c.window > 0 && query/c.group-p >= c.window {
				continue
			}
			var score float64
			for d := range c.width {
				score += float64(c.queries[query*c.width+d]) * float64(c.keys[p*c.width+d])
			}
			weight := math.Exp(score * testScale)
			total += weight
			for d := range sum {
				sum[d] += weight * float64(c.values[p*c.width+d])
			}
		}
		for _, v := range sum {
			out = append(out, v/total)
		}
	}
	return out
}

func TestAttentionMatchesItsDefinitionInAnyBatch(t *testing.T) {
	one, three := parallel.NewPool(1), parallel.NewPool(3)
	defer three.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		for typ, tolerance := range map[gguf.Type]float64{gguf.F32: 1e-5, gguf.F16: 5e-3, gguf.Q8_0: 8e-2} {
			// Where an end or a window's start passes a segment's, a team's queries see different ones.
			for _, shape := range [][5]int{
				{0, 70, 8, 1}, {0, 40, 80, 3}, {segmentPositions - 7, segmentPositions + 8, 64, 1},
				{2*segmentPositions - 3, 2*segmentPositions + 4, 32, 2},
				{0, 40, 8, 2, 5}, {segmentPositions + 3, segmentPositions + 20, 32, 1, 10},
				{2*segmentPositions + 35, 2*segmentPositions + 50, 32, 1, segmentPositions + 40},
			} {
				from, c := shape[0], newAttentionCase(random, typ, shape[1], shape[2], shape[3])
				c.window = shape[4]
				alone := c.run(one, from, 1)
				for i, want := range c.byDefinition(from) {
					if !(math.Abs(float64(alone[i])-want) <= tolerance) {
						t.Fatalf("%s, %v: output %d is %g, want %g", typ, shape, i, alone[i], want)
					}
				}
				for batch, pool := range map[int]*parallel.Pool{1: three, 5: one, 9: three, 100: one} {
					if !slices.Equal(c.run(pool, from, batch), alone) {
						t.Errorf("%s, %v: batches of %d on %d threads change the bits",
							typ, shape, batch, pool.Threads())
					}
				}
			}
		}
	})
}

func TestAttentionSurvivesScoresFarApart(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		for _, loud := range []int{3, segmentPositions + 3} {
			c := newAttentionCase(rand.New(rand.NewPCG(2, 2)), gguf.F32, segmentPositions+9, 32, 1)
			for d, q := range c.queries[len(c.queries)-32:] {
				c.keys[loud*32+d] = 1000 * q
			}
			got, want := c.run(parallel.NewPool(1), c.positions-1, 1), c.values[loud*32:][:32]
			if !slices.Equal(got, want) {
				t.Errorf("got %v, want the value at %d: %v", got, loud, want)
			}
		}
	})
}
