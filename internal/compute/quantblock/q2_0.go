package quantblock

import "github.com/zenlm/zq/gguf"

// A stored block has 64 codes, which are two parts as in Q1_0.
var q2_0 = &Format{
	Type:  gguf.Q2_0,
	Grid:  Grid{Size: 32, Group: 32, Bits: 2, Levels: []int8{-1, 0, 1, 2}},
	codes: []plane{{offset: 2, bits: 2, run: 1}},
}
