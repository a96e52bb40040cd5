package autograd

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func TestQuickRoundingMatchesTheEncoder(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		for _, scale := range []float64{0, 1e-20, 0.03, 5e4, 1e9} {
			x := make([]float32, 256)
			for i := range x {
				x[i] = float32(scale * math.Sin(float64(i*i)))
			}
			got, want := make([]byte, gguf.Q8_0.RowBytes(len(x))), make([]byte, gguf.Q8_0.RowBytes(len(x)))
			err := errors.Join(quantblock.Encode(gguf.Q8_0, x, len(x), nil, want), encodeQuickly(gguf.Q8_0, x, got))
			if err != nil || !slices.Equal(got, want) {
				t.Errorf("at a scale of %g: got %v and %v, want %v", scale, got, err, want)
			}
		}
	})
}
