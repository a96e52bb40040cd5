package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

var iq2XXSBook = newCodebook(8, 3, iq2XXSEntries)

// After D, each group has a byte for each of its four entries, and then a word
// with seven signs for each and the scale on top.
var iq2XXS = &Format{
	Type: gguf.IQ2_XXS,
	Grid: Grid{Size: 256, Group: 32, Bits: 3, Levels: iq2Levels, Shift: 3, ScaleLow: 1, ScaleHigh: 31},
	book: iq2XXSBook, flips: evenSigns, effort: iq2Effort,
	read: func(src []byte, b *Block) {
		for g := range 8 {
			group := src[2+8*g:]
			word := binary.LittleEndian.Uint32(group[4:])
			b.Scales[g] = oddScale(uint8(word >> 28))
			for i, entry := range group[:4] {
				iq2XXSBook.expand(b, 4*g+i, cell{first: int(entry), flipped: withParity(word >> (7 * i))})
			}
		}
	},
	write: func(b *Block, dst []byte) {
		for g := range 8 {
			group, word := dst[2+8*g:], uint32(storedScale(b.Scales[g]))<<28
			for i := range 4 {
				c := iq2XXSBook.find(b, 4*g+i)
				group[i] = uint8(c.first)
				word |= uint32(c.flipped&127) << (7 * i)
			}
			binary.LittleEndian.PutUint32(group[4:], word)
		}
	},
}
