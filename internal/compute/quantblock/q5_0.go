package quantblock

import "github.com/zenlm/zq/gguf"

var q5_0 = &Format{
	Type:  gguf.Q5_0,
	Grid:  Grid{Size: 32, Group: 32, Bits: 5, Zero: 16},
	codes: []plane{{offset: 6, bits: 4, run: 16}, {offset: 2, bits: 1, run: 1}},
}
