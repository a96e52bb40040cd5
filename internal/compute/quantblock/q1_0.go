package quantblock

import "github.com/zenlm/zq/gguf"

// A stored block has 128 signs. It is described as four parts of 32, which share its scale,
// because that is how the inputs of its products are rounded.
var q1_0 = &Format{
	Type:  gguf.Q1_0,
	Grid:  Grid{Size: 32, Group: 32, Bits: 1, Levels: []int8{-1, 1}},
	codes: []plane{{offset: 2, bits: 1, run: 1}},
}
