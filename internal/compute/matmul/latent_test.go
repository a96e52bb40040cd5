package matmul

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

// bothCaches returns a latent cache of one head, and one that has the same vectors twice.
func bothCaches(typ gguf.Type, positions, keyWidth, valueWidth int) (latent, doubled *Cache) {
	latent, doubled = NewLatentCache(typ, 1, keyWidth, valueWidth), NewCache(typ, 1, keyWidth, valueWidth)
	var w CacheWriter
	keys := simdtest.Bell(rand.New(rand.NewPCG(1, 1)), positions*keyWidth)
	for _, c := range []*Cache{latent, doubled} {
		c.Reserve(positions)
		for position := range positions {
			w.Store(c, 0, position, keys[position*keyWidth:], keys[position*keyWidth:])
		}
	}
	return latent, doubled
}

func attendTo(a *Attender, span Span, group, window int) []float32 {
	queries := simdtest.Bell(rand.New(rand.NewPCG(2, 2)), span.Tokens*group*span.Cache.key.width)
	out := make([]float32, span.Tokens*group*span.Cache.value.width)
	a.Attend(Attention{
		Queries: queries, Out: out, Spans: []Span{span}, Heads: 1, Group: group, Scale: testScale, Window: window,
	})
	return out
}

func TestALatentCacheGivesTheBitsOfOneThatHasItsVectorsTwice(t *testing.T) {
	one, three := parallel.NewPool(1), parallel.NewPool(3)
	defer three.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		for _, typ := range CacheTypes {
			latent, doubled := bothCaches(typ, 2*segmentPositions+20, 80, 64)
			for _, c := range []struct{ position, tokens, group, window int }{
				{0, 1, 20, 0}, {0, 40, 5, 0}, {segmentPositions - 4, 9, 7, 0}, {2*segmentPositions + 19, 1, 33, 0},
				{2*segmentPositions - 10, 30, 3, 15},
			} {
				want := attendTo(NewAttender(one), Span{doubled, c.position, c.tokens, false}, c.group, c.window)
				for _, pool := range []*parallel.Pool{one, three} {
					got := attendTo(NewAttender(pool), Span{latent, c.position, c.tokens, false}, c.group, c.window)
					if !slices.Equal(got, want) {
						t.Errorf("%s, %+v: the bits differ on %d threads", typ, c, pool.Threads())
					}
				}
			}
		}
	})
}

func TestADoubledPageBecomesALatentOne(t *testing.T) {
	a := NewAttender(parallel.NewPool(1))
	for _, typ := range CacheTypes {
		latent, doubled := bothCaches(typ, PagePositions, 80, 64)
		want := attendTo(a, Span{latent, 0, PagePositions, false}, 2, 0)
		clear(latent.pages[0])
		latent.FromDoubled(latent.pages[0], doubled.pages[0])
		if !slices.Equal(attendTo(a, Span{latent, 0, PagePositions, false}, 2, 0), want) {
			t.Errorf("%s: the page gives other bits", typ)
		}
	}
}

// BenchmarkLatentDecoding is a token of DeepSeek V2-Lite, GLM-4.7-Flash and DeepSeek V3 at a depth of 8,192,
// with enough layers that the caches come from memory.
func BenchmarkLatentDecoding(b *testing.B) {
	const depth, layers = 8192, 16
	a := NewAttender(parallel.NewPool(1))
	for _, typ := range CacheTypes {
		caches := map[string][]*Cache{}
		for range layers {
			latent, doubled := bothCaches(typ, depth, 576, 512)
			caches["once"], caches["twice"] = append(caches["once"], latent), append(caches["twice"], doubled)
		}
		for _, group := range []int{16, 20, 128} {
			queries, out := simdtest.Bell(rand.New(rand.NewPCG(2, 2)), group*576), make([]float32, group*512)
			for _, name := range []string{"twice", "once"} {
				b.Run(fmt.Sprint(typ, "/", group, "/", name), func(b *testing.B) {
					for i := 0; b.Loop(); i++ {
						spans := []Span{{caches[name][i%layers], depth - 1, 1, false}}
						a.Attend(Attention{
							Queries: queries, Out: out, Spans: spans, Heads: 1, Group: group, Scale: 0.04,
						})
					}
				})
			}
		}
	}
}
