package quantblock

import "github.com/zenlm/zq/gguf"

var q4K = &Format{
	Type:  gguf.Q4_K,
	Grid:  Grid{Size: 256, Group: 32, Bits: 4, HasMin: true, ScaleHigh: 63},
	dMin:  2,
	codes: []plane{{offset: 16, bits: 4, run: 32}},
	read:  readSixBitScales,
	write: writeSixBitScales,
}

// Bytes 4 to 7 hold the first four scales and bytes 8 to 11 the first four mins.
// The last four of each have their top two bits above those, and their low four
// in bytes 12 to 15.
func readSixBitScales(src []byte, b *Block) {
	for g := range 4 {
		scale, minimum, low := src[4+g], src[8+g], src[12+g]
		b.Scales[g], b.Mins[g] = int8(scale&63), minimum&63
		b.Scales[g+4], b.Mins[g+4] = int8(scale>>6<<4|low&15), minimum>>6<<4|low>>4
	}
}

func writeSixBitScales(b *Block, dst []byte) {
	for g := range 4 {
		scale, minimum := uint8(b.Scales[g+4]), b.Mins[g+4]
		dst[4+g] = uint8(b.Scales[g]) | scale>>4<<6
		dst[8+g] = b.Mins[g] | minimum>>4<<6
		dst[12+g] = scale&15 | minimum<<4
	}
}
