package quantblock

import "github.com/zenlm/zq/gguf"

var iq2SBook = newCodebook(8, 3, iq2SEntries)

// After D come the entries' low bytes, the signs, the entries' top two bits, and the scales.
var iq2S = &Format{
	Type: gguf.IQ2_S,
	Grid: Grid{Size: 256, Group: 16, Bits: 3, Levels: iq2Levels, Shift: 3, ScaleLow: 1, ScaleHigh: 31},
	book: iq2SBook, flips: anySigns, effort: iq2Effort,
	read: func(src []byte, b *Block) {
		for i := range 32 {
			top := src[66+i/4] >> (i % 4 * 2) & 3
			iq2SBook.expand(b, i, cell{first: int(src[2+i]) | int(top)<<8, flipped: src[34+i]})
		}
		readOddScales(src[74:], b.Scales[:])
	},
	write: func(b *Block, dst []byte) {
		for i := range 32 {
			c := iq2SBook.find(b, i)
			dst[2+i], dst[34+i] = uint8(c.first), c.flipped
			dst[66+i/4] |= uint8(c.first>>8) << (i % 4 * 2)
		}
		writeOddScales(b.Scales[:], dst[74:])
	},
}
