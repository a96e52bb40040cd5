package quantblock

import "github.com/zenlm/zq/gguf"

var iq3SBook = newCodebook(4, 8, iq3SEntries)

// After D come the entries' low bytes, their top bits, the signs, and the scales.
var iq3S = &Format{
	Type: gguf.IQ3_S,
	Grid: Grid{
		Size: 256, Group: 32, Bits: 4, ScaleLow: 1, ScaleHigh: 31,
		Levels: []int8{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
	},
	book: iq3SBook, flips: anySigns, effort: iq3Effort,
	read: func(src []byte, b *Block) {
		for i := range 32 {
			tops := int(src[66+i/4] >> (i % 4 * 2))
			iq3SBook.expand(b, i, cell{int(src[2+2*i]) | tops&1<<8, int(src[3+2*i]) | tops&2<<7, src[74+i]})
		}
		readOddScales(src[106:], b.Scales[:8])
	},
	write: func(b *Block, dst []byte) {
		for i := range 32 {
			c := iq3SBook.find(b, i)
			dst[2+2*i], dst[3+2*i], dst[74+i] = uint8(c.first), uint8(c.second), c.flipped
			dst[66+i/4] |= uint8(c.first>>8|c.second>>8<<1) << (i % 4 * 2)
		}
		writeOddScales(b.Scales[:8], dst[106:])
	},
}
