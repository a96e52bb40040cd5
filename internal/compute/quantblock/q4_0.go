package quantblock

import "github.com/zenlm/zq/gguf"

var q4_0 = &Format{
	Type:  gguf.Q4_0,
	Grid:  Grid{Size: 32, Group: 32, Bits: 4, Zero: 8},
	codes: []plane{{offset: 2, bits: 4, run: 16}},
}
