package quantblock

import "github.com/zenlm/zq/gguf"

var q5K = &Format{
	Type:  gguf.Q5_K,
	Grid:  Grid{Size: 256, Group: 32, Bits: 5, HasMin: true, ScaleHigh: 63},
	dMin:  2,
	codes: []plane{{offset: 48, bits: 4, run: 32}, {offset: 16, bits: 1, run: 32}},
	read:  readSixBitScales,
	write: writeSixBitScales,
}
