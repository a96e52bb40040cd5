package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// These follow their references in simd/fit.go operation for operation: nothing may be fused.

func refitStep(f *Kernel) {
	const step, loss, sumRQ, sumQQ = 0, 2, 3, 5 // the fields of a simd.Trial
	trial, best := Integer("trial"), Integer("best")
	zero, change, v, kept, mask := f.Vector(), f.Vector(), f.Vectors(3), f.Vector(), f.Vector()
	Zero(zero)
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		field := func(index int) Mem { return At(trial, index*lanesBytes+offset) }
		VMOVUPS(field(sumQQ), v[2])
		VMOVUPS(field(sumRQ), v[0])
		VDIVPS(v[2], v[0], kept)
		Zero(change)
		f.Less(zero, v[2], mask)
		f.Choose(mask, kept, change)
		VMULPS(change, v[0], kept)
		VMOVUPS(field(loss), v[0])
		VSUBPS(kept, v[0], v[0])
		VADDPS(field(step), change, v[1])
		f.Less(v[0], At(best, offset), mask)
		for i, value := range v {
			VMOVUPS(At(best, i*lanesBytes+offset), kept)
			f.Choose(mask, value, kept)
			VMOVUPS(kept, At(best, i*lanesBytes+offset))
		}
	}
}

func summarize(f *Kernel) {
	out, v, sums := Integer("out"), f.Vector(), f.Vectors(3)
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		x, weights := Integer("x"), Integer("weights")
		VMOVUPS(At(x, offset), sums[0])
		VMOVUPS(At(x, offset), sums[1])
		Zero(sums[2])
		f.Loop(Integer("n"), 1, func() {
			VMOVUPS(At(x, offset), v)
			VMINPS(sums[0], v, sums[0])
			VMAXPS(sums[1], v, sums[1])
			VADDPS(At(weights, offset), sums[2], sums[2])
			Advance(lanesBytes, x, weights)
		})
		for i, sum := range sums {
			VMOVUPS(sum, At(out, i*lanesBytes+offset))
		}
	}
}

func weigh(f *Kernel) {
	high, share := f.Broadcast("limit"), f.Broadcast("share")
	low, floor, v, factor := f.Vector(), f.Vector(), f.Vector(), f.Vector()
	VXORPS(Words(1<<31), high, low)
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		x := Integer("x")
		Zero(floor)
		f.Loop(Integer("n"), 1, func() {
			VMAXPS(At(x, offset), low, v)
			VMINPS(v, high, v)
			VMOVUPS(v, At(x, offset))
			VMULPS(v, v, v)
			VADDPS(v, floor, floor)
			Advance(lanesBytes, x)
		})
		VMULPS(share, floor, floor)
		VADDPS(Float(0x1p-60), floor, floor)
		x, weights, importance := Integer("x"), Integer("weights"), Integer("importance")
		f.Loop(Integer("n"), 1, func() {
			VMOVUPS(At(x, offset), v)
			VMULPS(v, v, v)
			VADDPS(floor, v, v)
			VSQRTPS(v, v)
			VBROADCASTSS(At(importance, 0), factor)
			VMULPS(factor, v, v)
			VMOVUPS(v, At(weights, offset))
			Advance(lanesBytes, x, weights)
			Advance(4, importance)
		})
	}
}
