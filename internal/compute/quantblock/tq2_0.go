package quantblock

import "github.com/zenlm/zq/gguf"

// The ternary formats have no group scales. They are described as groups whose
// scale is 1, which is a shape that the kernels know.
var ternary = Grid{Size: 256, Group: 32, Bits: 2, Zero: 1, ScaleLow: 1, ScaleHigh: 1}

var ternaryScales = [MaxGroups]int8{1, 1, 1, 1, 1, 1, 1, 1}

var tq2_0 = &Format{
	Type:  gguf.TQ2_0,
	Grid:  ternary,
	d:     64,
	codes: []plane{{offset: 0, bits: 2, run: 32}},
	read:  func(_ []byte, b *Block) { b.Scales = ternaryScales },
}
