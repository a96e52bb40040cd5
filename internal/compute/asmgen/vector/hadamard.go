package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

func butterfly(f *Kernel) {
	x, v := f.Vector(), f.Vector()
	each(f, []string{"x", "y"}, func(at []Mem) {
		VMOVUPS(at[0], x)
		VADDPS(at[1], x, v)
		VSUBPS(at[1], x, x)
		VMOVUPS(v, at[0])
		VMOVUPS(x, at[1])
	})
}

// hadamard takes the butterflies within each 16 floats. A lane becomes its partner plus or minus itself.
func hadamard(f *Kernel) {
	const width = 16
	var partners, signs []reg.VecPhysical
	for stride := 1; stride < f.Lanes; stride *= 2 {
		var order, sign []uint32
		for lane := range f.Lanes {
			order = append(order, uint32(lane^stride))
			sign = append(sign, math.Float32bits(float32(1-lane/stride%2*2)))
		}
		partner, signed := f.Vector(), f.Vector()
		VMOVUPS(Words(order...), partner)
		VMOVUPS(Words(sign...), signed)
		partners, signs = append(partners, partner), append(signs, signed)
	}
	x, values, spare := Integer("x"), f.Vectors(width/f.Lanes), f.Vector()
	f.Loop(Integer("n"), width, func() {
		for i, v := range values {
			VMOVUPS(At(x, i*f.Bytes()), v)
			for stage, partner := range partners {
				VPERMPS(v, partner, spare)
				VFMADD213PS(spare, signs[stage], v)
			}
		}
		if len(values) == 2 {
			VSUBPS(values[1], values[0], spare)
			VADDPS(values[1], values[0], values[0])
			VMOVUPS(spare, At(x, f.Bytes()))
		}
		VMOVUPS(values[0], At(x, 0))
		Advance(4*width, x)
	})
}
