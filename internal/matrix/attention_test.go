package matrix

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/simd/simdtest"
)

func TestAttentionMatchesItsDefinitionInAnyBatch(t *testing.T) {
	const positions, scale = 75, 0.3
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		for typ, tolerance := range map[gguf.Type]float64{gguf.F32: 1e-5, gguf.F16: 5e-3} {
			for _, width := range []int{8, 64, 80} {
				q, k, v := simdtest.Bell(random, positions*width), simdtest.Bell(random, positions*width), simdtest.Bell(random, positions*width)
				run := func(batch int) []float32 {
					var a Attention
					cache, out := NewCache(typ, width), make([]float32, len(q))
					batch = min(batch, cache.TileTokens())
					for first := 0; first < positions; first += batch {
						end := min(positions, first+batch)
						cache.Reserve(end)
						for p := first; p < end; p++ {
							cache.Store(p, k[p*width:], v[p*width:])
						}
						a.Attend(cache, q[first*width:], out[first*width:], width, first, end-first, scale)
					}
					return out
				}
				alone := run(1)
				for i, got := range alone {
					token := i / width
					var want, total float64
					for p := range token + 1 {
						var score float64
						for d := range width {
							score += float64(q[token*width+d]) * float64(k[p*width+d])
						}
						weight := math.Exp(score * scale)
						want, total = want+weight*float64(v[p*width+i%width]), total+weight
					}
					if want /= total; !(math.Abs(float64(got)-want) <= tolerance) {
						t.Fatalf("%s, width %d: output %d is %g, want %g", typ, width, i, got, want)
					}
				}
				for _, batch := range []int{2, 5, 100} {
					if !slices.Equal(run(batch), alone) {
						t.Errorf("%s, width %d: batches of %d change the bits", typ, width, batch)
					}
				}
			}
		}
	})
}
