package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

var iq3XXSBook = newCodebook(4, 8, iq3XXSEntries)

// After D comes a byte for each entry, and then for each group a word with seven
// signs for each cell and the scale on top.
var iq3XXS = &Format{
	Type: gguf.IQ3_XXS,
	Grid: Grid{
		Size: 256, Group: 32, Bits: 4, Shift: 2, ScaleLow: 1, ScaleHigh: 31,
		Levels: []int8{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
	},
	book: iq3XXSBook, flips: evenSigns, effort: iq3Effort,
	read: func(src []byte, b *Block) {
		for g := range 8 {
			entries, word := src[2+8*g:], binary.LittleEndian.Uint32(src[66+4*g:])
			b.Scales[g] = oddScale(uint8(word >> 28))
			for i := range 4 {
				iq3XXSBook.expand(b, 4*g+i, cell{int(entries[2*i]), int(entries[2*i+1]), withParity(word >> (7 * i))})
			}
		}
	},
	write: func(b *Block, dst []byte) {
		for g := range 8 {
			entries, word := dst[2+8*g:], uint32(storedScale(b.Scales[g]))<<28
			for i := range 4 {
				c := iq3XXSBook.find(b, 4*g+i)
				entries[2*i], entries[2*i+1] = uint8(c.first), uint8(c.second)
				word |= uint32(c.flipped&127) << (7 * i)
			}
			binary.LittleEndian.PutUint32(dst[66+4*g:], word)
		}
	},
}
