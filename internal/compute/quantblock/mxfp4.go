package quantblock

import "github.com/zenlm/zq/gguf"

// The levels are the four-bit floats, doubled. The first byte e stands for 2^(e-128).
var mxfp4 = &Format{
	Type: gguf.MXFP4,
	Grid: Grid{
		Size: 32, Group: 32, Bits: 4, BF16Scale: true,
		Levels: []int8{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
	},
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
}
