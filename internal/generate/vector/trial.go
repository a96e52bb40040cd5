package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/generate/x86"
)

const lanesBytes = 64 // simd.Lanes

// try is simd.Trial.Run, operation for operation: nothing here may be fused.
func try(f *Kernel) {
	const lessThan = U8(1)
	low, high := f.Broadcast("low"), f.Broadcast("high")
	step, minimum, inverse := f.Vector(), f.Vector(), f.Vector()
	r, q, weighted, term := f.Vector(), f.Vector(), f.Vector(), f.Vector()
	sums := f.Vectors(5)
	loss, sumRQ, sumR, sumQQ, sumQ := sums[0], sums[1], sums[2], sums[3], sums[4]
	addProduct := func(factor, total reg.VecPhysical) {
		VMULPS(factor, weighted, term)
		VADDPS(term, total, total)
	}

	trial := Integer("trial")
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		VMOVUPS(At(trial, offset), step)
		VMOVUPS(At(trial, offset+lanesBytes), minimum)
		VMOVUPS(Float(1), inverse)
		VDIVPS(step, inverse, inverse)
		VMULPS(step, step, term)
		if f.Level == AVX512 {
			VCMPPS(lessThan, Float(0x1p-80), term, reg.K1)
			VPMOVM2D(reg.K1, term)
		} else {
			VCMPPS(lessThan, Float(0x1p-80), term, term)
		}
		VANDNPS(inverse, term, inverse)
		Zero(sums...)

		x, weights := Integer("x"), Integer("weights")
		f.Loop(Integer("n"), 1, func() {
			VADDPS(At(x, offset), minimum, r)
			VMULPS(inverse, r, q)
			VMAXPS(low, q, q)
			VMINPS(high, q, q)
			f.Round(q, q)
			VMULPS(step, q, term)
			VSUBPS(term, r, r)
			VMULPS(At(weights, offset), r, weighted)
			addProduct(r, loss)
			addProduct(q, sumRQ)
			VADDPS(weighted, sumR, sumR)
			VMULPS(At(weights, offset), q, weighted)
			addProduct(q, sumQQ)
			VADDPS(weighted, sumQ, sumQ)
			Advance(lanesBytes, x, weights)
		})
		for i, total := range sums {
			VMOVUPS(total, At(trial, offset+(2+i)*lanesBytes))
		}
	}
}
