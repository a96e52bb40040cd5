package quantblock

import "github.com/zenlm/zq/gguf"

// Each scale is stored plus 32.
var q3KScales = []plane{{offset: 96, bits: 4, run: 8}, {offset: 104, bits: 2, run: 4}}

var q3K = &Format{
	Type:  gguf.Q3_K,
	Grid:  Grid{Size: 256, Group: 16, Bits: 3, Zero: 4, ScaleLow: -32, ScaleHigh: 31},
	d:     108,
	codes: []plane{{offset: 32, bits: 2, run: 32}, {offset: 0, bits: 1, run: 32}},
	read: func(src []byte, b *Block) {
		var stored [16]byte
		readPlanes(q3KScales, src, stored[:])
		for g, scale := range stored {
			b.Scales[g] = int8(scale) - 32
		}
	},
	write: func(b *Block, dst []byte) {
		var stored [16]byte
		for g, scale := range b.Scales {
			stored[g] = uint8(scale + 32)
		}
		writePlanes(q3KScales, stored[:], dst)
	},
}
