package quantblock

import "github.com/zenlm/zq/gguf"

var q2K = &Format{
	Type:  gguf.Q2_K,
	Grid:  Grid{Size: 256, Group: 16, Bits: 2, HasMin: true, ScaleHigh: 15},
	d:     80,
	dMin:  82,
	codes: []plane{{offset: 16, bits: 2, run: 32}},
	read: func(src []byte, b *Block) {
		for g, both := range src[:16] {
			b.Scales[g], b.Mins[g] = int8(both&15), both>>4
		}
	},
	write: func(b *Block, dst []byte) {
		for g := range 16 {
			dst[g] = uint8(b.Scales[g]) | b.Mins[g]<<4
		}
	},
}
