package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

// First come the entries' low bytes, then for each its top three bits and its
// shift. Last are four words of 16 bits, each with four scales and a quarter of D.
var iq1M = &Format{
	Type: gguf.IQ1_M,
	Grid: Grid{Size: 256, Group: 16, Bits: 3, Levels: iq1Levels, Shift: 3, ScaleLow: 1, ScaleHigh: 15},
	d:    elsewhere,
	book: iq1Book, flips: cellShift, effort: iq1Effort,
	read: func(src []byte, b *Block) {
		for i, low := range src[:32] {
			rest := uint16(src[32+i/2] >> (i % 2 * 4))
			iq1Book.expand(b, i, cell{first: int(low) | int(rest&7)<<8, flipped: allOrNone(rest >> 3)})
		}
		for quarter := range 4 {
			word := binary.LittleEndian.Uint16(src[48+2*quarter:])
			b.D = b.D>>4 | word&0xf000
			for i := range 4 {
				b.Scales[4*quarter+i] = oddScale(uint8(word >> (3 * i) & 7))
			}
		}
	},
	write: func(b *Block, dst []byte) {
		for i := range 32 {
			c := iq1Book.find(b, i)
			dst[i] = uint8(c.first)
			dst[32+i/2] |= (uint8(c.first>>8) | c.flipped&8) << (i % 2 * 4)
		}
		for quarter := range 4 {
			word := b.D >> (4 * quarter) << 12
			for i, scale := range b.Scales[4*quarter:][:4] {
				word |= uint16(storedScale(scale)) << (3 * i)
			}
			binary.LittleEndian.PutUint16(dst[48+2*quarter:], word)
		}
	},
}
