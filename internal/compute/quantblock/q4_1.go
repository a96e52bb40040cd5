package quantblock

import "github.com/zenlm/zq/gguf"

var q4_1 = &Format{
	Type:  gguf.Q4_1,
	Grid:  Grid{Size: 32, Group: 32, Bits: 4, HasMin: true},
	dMin:  2,
	codes: []plane{{offset: 4, bits: 4, run: 16}},
}
