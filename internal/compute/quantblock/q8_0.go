package quantblock

import (
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

var q8_0 = &Format{
	Type:   gguf.Q8_0,
	Grid:   Grid{Size: 32, Group: 32, Bits: 8, Zero: 128},
	codes:  []plane{{offset: 2, bits: 8, run: 32}},
	signed: true,
	// The format's reference rounding, so that every tool writes the same bytes.
	encode: func(x []float32, b *Block) {
		d := min(simd.Magnitude(x)/127, simd.MaxHalf)
		inverse := simd.Inverse(d)
		b.D = simd.ToHalf(d)
		for i, v := range x {
			scaled := float64(float32(v * inverse))
			if math.Abs(scaled) > 127 {
				scaled = math.Copysign(127, scaled)
			}
			b.Codes[i] = uint8(128 + int(scaled+math.Copysign(0.5, scaled)))
		}
	},
}
