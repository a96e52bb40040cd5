package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// pairInt16 rounds a run of each of two rows, times each column's scale, into the halves of one run of words.
func pairInt16(f *Kernel) {
	dst, scales, halves := Integer("dst"), Integer("scales"), f.Vectors(2)
	rows := []reg.Register{Integer("a"), Integer("b")}
	for offset := 0; offset < rowBytes; offset += f.Bytes() {
		for i, v := range halves {
			VMOVUPS(At(rows[i], offset), v)
			VMULPS(At(scales, offset), v, v)
			VCVTPS2DQ(v, v)
		}
		VPSLLD(U8(16), halves[1], halves[1])
		VPBLENDW(U8(0xaa), halves[1], halves[0], halves[0])
		VMOVUPS(halves[0], At(dst, offset))
	}
}

func toInt16(f *Kernel) {
	dst, x, scale, halves := Integer("dst"), Integer("x"), f.Broadcast("scale"), f.Vectors(2)
	f.Loop(Integer("n"), 2*f.Lanes, func() {
		for i, v := range halves {
			VMULPS(At(x, i*f.Bytes()), scale, v)
			VCVTPS2DQ(v, v)
		}
		VPACKSSDW(halves[1], halves[0], halves[0])
		VPERMQ(U8(0xd8), halves[0], halves[0]) // the packing works within 128 bits
		VMOVUPS(halves[0], At(dst, 0))
		Advance(2*f.Bytes(), x)
		Advance(f.Bytes(), dst)
	})
}

func scaleSums(f *Kernel) {
	sums, steps, step, v := Integer("sums"), Integer("steps"), f.Broadcast("step"), f.Vector()
	f.Loop(Integer("n"), f.Lanes, func() {
		VCVTDQ2PS(At(sums, 0), v)
		VMULPS(At(steps, 0), v, v)
		VMULPS(step, v, v)
		VMOVUPS(v, At(sums, 0))
		Advance(f.Bytes(), sums, steps)
	})
}
