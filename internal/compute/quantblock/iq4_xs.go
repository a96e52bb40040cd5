package quantblock

import "github.com/zenlm/zq/gguf"

// Each scale is stored plus 32.
var iq4XSScales = []plane{{offset: 4, bits: 4, run: 1}, {offset: 2, bits: 2, run: 1}}

var iq4XS = &Format{
	Type:   gguf.IQ4_XS,
	Grid:   Grid{Size: 256, Group: 32, Bits: 4, Levels: iq4Levels, ScaleLow: -32, ScaleHigh: 31},
	codes:  []plane{{offset: 8, bits: 4, run: 16}},
	ladder: iq4Ladder,
	read: func(src []byte, b *Block) {
		var stored [8]byte
		readPlanes(iq4XSScales, src, stored[:])
		for g, scale := range stored {
			b.Scales[g] = int8(scale) - 32
		}
	},
	write: func(b *Block, dst []byte) {
		var stored [8]byte
		for g := range stored {
			stored[g] = uint8(b.Scales[g] + 32)
		}
		writePlanes(iq4XSScales, stored[:], dst)
	},
}
