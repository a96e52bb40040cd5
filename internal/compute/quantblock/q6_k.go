package quantblock

import "github.com/zenlm/zq/gguf"

var q6K = &Format{
	Type:  gguf.Q6_K,
	Grid:  Grid{Size: 256, Group: 16, Bits: 6, Zero: 32, ScaleLow: -128, ScaleHigh: 127},
	d:     208,
	codes: []plane{{offset: 0, bits: 4, run: 64}, {offset: 128, bits: 2, run: 32}},
	read: func(src []byte, b *Block) {
		for g, scale := range src[192:208] {
			b.Scales[g] = int8(scale)
		}
	},
	write: func(b *Block, dst []byte) {
		for g, scale := range b.Scales {
			dst[192+g] = uint8(scale)
		}
	},
}
