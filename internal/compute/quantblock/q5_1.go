package quantblock

import "github.com/zenlm/zq/gguf"

var q5_1 = &Format{
	Type:  gguf.Q5_1,
	Grid:  Grid{Size: 32, Group: 32, Bits: 5, HasMin: true},
	dMin:  2,
	codes: []plane{{offset: 8, bits: 4, run: 16}, {offset: 4, bits: 1, run: 1}},
}
