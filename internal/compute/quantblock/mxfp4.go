package quantblock

import (
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// fp4Levels are the four-bit floats (E2M1), doubled.
var fp4Levels = []int8{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

// The first byte e stands for 2^(e-128), so D is a power of two, and Pack drops any fraction.
var mxfp4 = &Format{
	Type:  gguf.MXFP4,
	Grid:  Grid{Size: 32, Group: 32, Bits: 4, BF16Scale: true, Levels: fp4Levels},
	d:     elsewhere,
	codes: []plane{{offset: 1, bits: 4, run: 16}},
	read: func(src []byte, b *Block) {
		if e := uint16(src[0]); e < 2 { // subnormal
			b.D = 0x20 << e
		} else {
			b.D = (e - 1) << 7
		}
		b.Scales[0] = 1
	},
	write: func(b *Block, dst []byte) {
		if b.D < 0x80 {
			dst[0] = uint8(b.D >> 6)
		} else {
			dst[0] = uint8(b.D>>7 + 1)
		}
	},
	ladder:    simd.NewLadder([]int8{-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12}),
	rungCodes: []uint8{15, 14, 13, 12, 11, 10, 9, 0, 0, 1, 2, 3, 4, 5, 6, 7},
}

// octaves are the candidates of a format whose step is a power of two, as factors of octaveSteps.
// The first may clip the largest value by a quarter, and the second never clips.
var octaves = combine([]float32{1, 2, 0.5}, zero, zero)

// octaveSteps returns the powers of two of which each lane's largest magnitude is 8 to 16 times.
// That is the step which the Microscaling standard prescribes.
func octaveSteps(x []simd.Lanes) (steps simd.Lanes) {
	const (
		exponentBits = 0x7f800000
		least        = 0x1p-39 // simd.Inverse takes half of it, and nothing smaller
	)
	for lane := range steps {
		var largest uint32
		for column := range x {
			largest = max(largest, math.Float32bits(x[column][lane])&exponentBits)
		}
		steps[lane] = max(math.Float32frombits(largest)/8, least)
	}
	return steps
}
