package matmul

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

// A row times itself is the largest sum that the integers must hold.
func TestRoughProductsOfExtremeVectors(t *testing.T) {
	const columns = 28672
	pool := parallel.NewPool(2)
	defer pool.Close()
	only := func(v float32) []float32 { return append(make([]float32, columns-1), v) }
	all := func(v float32) []float32 { return slices.Repeat([]float32{v}, columns) }
	simdtest.EachLevel(t, func(t *testing.T) {
		m := NewMultiplier(pool)
		for name, x := range map[string][]float32{
			"one column": only(-3), "all alike": all(0.75), "zero": all(0), "small": all(0x1p-40), "large": all(0x1p40),
			"NaN": only(float32(math.NaN())), "infinite": only(float32(math.Inf(1))),
		} {
			got := multiply(t, m, packWith(t, Pack16Bit, pool, gguf.F32, view[byte](x), columns), x)[0]
			want := simd.Dot(x, x)
			finite := want <= math.MaxFloat32
			if finite != (got <= math.MaxFloat32) ||
				finite && math.Abs(float64(got-want)) > float64(want)/128 {
				t.Errorf("%s: the square is %g, want %g", name, got, want)
			}
		}
	})
}

func Benchmark16BitProducts(b *testing.B) {
	const rows, tokens = 2048, 512
	pool, random := parallel.NewPool(0), rand.New(rand.NewPCG(7, 8))
	defer pool.Close()
	for _, columns := range []int{576, 2048, 8192} {
		data, x := randomWeights(random, gguf.BF16, rows, columns, false), simdtest.Bell(random, tokens*columns)
		for i, pack := range []packer{Pack, Pack16Bit} {
			weights := packWith(b, pack, pool, gguf.BF16, data, columns)
			m := NewMultiplier(pool)
			p := Product{Matrix: weights, Out: make([]float32, tokens*rows)}
			b.Run(fmt.Sprintf("%d/%s", columns, []string{"exact", "16-bit"}[i]), func(b *testing.B) {
				for b.Loop() {
					m.Multiply(x, p)
				}
				b.ReportMetric(2*float64(b.N)*rows*tokens*float64(columns)/float64(b.Elapsed().Nanoseconds()), "Gop/s")
			})
		}
	}
}
