package matmul

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func Test16BitProductsAreCloseAndBatchInvariant(t *testing.T) {
	t.Run("BF16", func(t *testing.T) { check16Bit(t, PackBF16, simd.HasPairs) })
	t.Run("16-bit", func(t *testing.T) {
		check16Bit(t, Pack16Bit, func() bool { return simd.HasPairs() || simd.HasInt16() })
	})
}

func check16Bit(t *testing.T, pack16 packer, available func() bool) {
	const rows, tokens = 168, 15
	pool := parallel.NewPool(2)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random, m := rand.New(rand.NewPCG(5, 6)), NewMultiplier(pool)
		for _, typ := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16, gguf.Q8_0} {
			for _, columns := range []int{64, 96, 2176} {
				data, x := randomWeights(random, typ, rows, columns, false), simdtest.Bell(random, tokens*columns)
				rounded := packWith(t, pack16, pool, typ, data, columns)
				got, want := multiply(t, m, rounded, x), multiply(t, m, pack(t, pool, typ, data, columns), x)
				var distance, length float64
				for i, v := range want {
					distance, length = math.Hypot(distance, float64(got[i]-v)), math.Hypot(length, float64(v))
				}
				rounds := available() && typ != gguf.Q8_0 && columns%64 == 0
				if !(distance < length/256) || (distance > 0) != rounds {
					t.Errorf("%s with %d columns is off by %g of its length", typ, columns, distance/length)
				}
				if !slices.Equal(multiply(t, m, rounded, x[3*columns:][:columns]), got[3*rows:][:rows]) {
					t.Errorf("%s with %d columns: a token differs between a batch and alone", typ, columns)
				}
			}
		}
	})
}
