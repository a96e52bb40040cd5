package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

var iq2XSBook = newCodebook(8, 3, iq2XSEntries)

// After D, each cell has nine bits for its entry and seven signs. The scales follow.
var iq2XS = &Format{
	Type: gguf.IQ2_XS,
	Grid: Grid{Size: 256, Group: 16, Bits: 3, Levels: iq2Levels, Shift: 3, ScaleLow: 1, ScaleHigh: 31},
	book: iq2XSBook, flips: evenSigns, effort: iq2Effort,
	read: func(src []byte, b *Block) {
		for i := range 32 {
			word := binary.LittleEndian.Uint16(src[2+2*i:])
			iq2XSBook.expand(b, i, cell{first: int(word & 511), flipped: withParity(uint32(word >> 9))})
		}
		readOddScales(src[66:], b.Scales[:])
	},
	write: func(b *Block, dst []byte) {
		for i := range 32 {
			c := iq2XSBook.find(b, i)
			binary.LittleEndian.PutUint16(dst[2+2*i:], uint16(c.first)|uint16(c.flipped)<<9)
		}
		writeOddScales(b.Scales[:], dst[66:])
	},
}
