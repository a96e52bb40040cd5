package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

// After D come the entries' low bytes. Then each group has 16 bits: the top three
// of each entry, three for the scale, and the shift.
var iq1S = &Format{
	Type: gguf.IQ1_S,
	Grid: Grid{Size: 256, Group: 32, Bits: 3, Levels: iq1Levels, Shift: 3, ScaleLow: 1, ScaleHigh: 15},
	book: iq1Book, flips: groupShift, effort: iq1Effort,
	read: func(src []byte, b *Block) {
		for g := range 8 {
			word := binary.LittleEndian.Uint16(src[34+2*g:])
			b.Scales[g] = oddScale(uint8(word >> 12 & 7))
			for i, low := range src[2+4*g:][:4] {
				iq1Book.expand(b, 4*g+i, cell{first: int(low) | int(word>>(3*i)&7)<<8, flipped: allOrNone(word >> 15)})
			}
		}
	},
	write: func(b *Block, dst []byte) {
		for g := range 8 {
			word := uint16(storedScale(b.Scales[g])) << 12
			for i := range 4 {
				c := iq1Book.find(b, 4*g+i)
				dst[2+4*g+i] = uint8(c.first)
				word |= uint16(c.first>>8)<<(3*i) | uint16(c.flipped)<<15
			}
			binary.LittleEndian.PutUint16(dst[34+2*g:], word)
		}
	},
}
