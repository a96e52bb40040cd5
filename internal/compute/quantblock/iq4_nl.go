package quantblock

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

var (
	iq4Levels = []int8{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
	iq4Ladder = simd.NewLadder(iq4Levels)
)

var iq4NL = &Format{
	Type:   gguf.IQ4_NL,
	Grid:   Grid{Size: 32, Group: 32, Bits: 4, Levels: iq4Levels},
	codes:  []plane{{offset: 2, bits: 4, run: 16}},
	ladder: iq4Ladder,
}
