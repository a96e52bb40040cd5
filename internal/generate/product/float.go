package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/generate/x86"
	"github.com/zenlm/zq/internal/matrix/panel"
)

// floatProduct multiplies a float panel by inputs laid out as [block][token][Unit]float32.
// One of the kind "onward" starts its sums from what is in out.
func floatProduct(level Level, kind string, t gguf.Type, shape tile) string {
	const unrolled = 4
	p := beginProduct(level, kind, t, shape)
	sums, size := p.cells(), t.BlockBytes()
	columnBytes := panel.Rows * size
	column := func(index int) {
		p.outer(func(vector int, dst reg.VecPhysical) {
			switch at := p.rows(p.weights, index*columnBytes, size, vector); t {
			case gguf.F16:
				VCVTPH2PS(at, dst)
			case gguf.BF16:
				LoadBrains(at, dst)
			default:
				VMOVUPS(at, dst)
			}
		}, func(token int) Mem {
			return At(p.input, 4*(token*panel.Unit+index))
		}, func(token, vector int, weights, input reg.VecPhysical) {
			VFMADD231PS(weights, input, sums[token][vector])
		})
	}
	p.passes(func() {
		if kind == "onward" {
			p.eachOutput(func(token, vector int, at Mem) { VMOVUPS(at, sums[token][vector]) })
		} else {
			sums.zero()
		}
		p.Loop(Integer("blocks"), 1, func() {
			p.Repeat(panel.Unit/unrolled, func() {
				prefetch(p.weights, 0, unrolled*columnBytes)
				for index := range unrolled {
					column(index)
				}
				Advance(unrolled*columnBytes, p.weights)
				Advance(unrolled*4, p.input)
			})
			Advance((p.tokens-1)*4*panel.Unit, p.input)
		})
		p.store(sums)
	})
	return p.name
}
