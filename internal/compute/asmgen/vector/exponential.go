package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

const runWidth = 32 // simd.RunWidth

// exp replaces x with its exponential, as 2^k × exp(r) with |r| ≤ ln 2 / 2 and
// seven terms of the series. Below -87.7 the power of two is built as 0.
func exp(f *Kernel, x, k, series reg.VecPhysical) {
	const ln2High = 0x1.63p-1 // so few bits that k × ln2High is exact
	// With x as the second source, a NaN passes through.
	VMOVUPS(Float(-88), k)
	VMAXPS(x, k, x)
	VMOVUPS(Float(88), k)
	VMINPS(x, k, x)
	VMULPS(Float(math.Log2E), x, k)
	f.Round(k, k)
	VFNMADD231PS(Float(ln2High), k, x)
	VFNMADD231PS(Float(math.Ln2-ln2High), k, x)
	VMOVUPS(Float(1.0/720), series)
	for _, factorial := range []float32{120, 24, 6, 2, 1, 1} {
		VFMADD213PS(Float(1/factorial), x, series)
	}
	VCVTPS2DQ(k, k)
	VPADDD(Words(127), k, k)
	VPSLLD(U8(23), k, k)
	VMULPS(k, series, x)
}

func sigmoidGate(f *Kernel) {
	linear, cubic := f.Broadcast("linear"), f.Broadcast("cubic")
	x, v, spare := f.Vector(), f.Vector(), f.Vectors(2)
	each(f, []string{"x"}, func(at []Mem) {
		VMOVUPS(at[0], x)
		VMULPS(x, cubic, v)
		VFNMSUB213PS(linear, x, v)
		VMULPS(x, v, v)
		exp(f, v, spare[0], spare[1])
		VADDPS(Float(1), v, v)
		VDIVPS(v, x, v)
		VMOVUPS(v, at[0])
	})
}

// eachRun calls body on each register's worth of the runs of x.
func eachRun(f *Kernel, body func(at Mem)) {
	x, stride := Integer("x"), Integer("stride")
	f.Loop(Integer("runs"), 1, func() {
		for lane := 0; lane < runWidth; lane += f.Lanes {
			body(At(x, 4*lane))
		}
		LEAQ(Mem{Base: x, Index: stride, Scale: 4}, x)
	})
}

func maximum(f *Kernel) {
	largest := f.Vector()
	VMOVUPS(Float(float32(math.Inf(-1))), largest)
	eachRun(f, func(at Mem) { VMAXPS(at, largest, largest) })
	give(f, VMAXPS, largest, f.Vector())
}

func exponentiate(f *Kernel) {
	shift, scale := f.Broadcast("shift"), f.Broadcast("scale")
	total, v, spare := f.Vector(), f.Vector(), f.Vectors(2)
	Zero(total)
	eachRun(f, func(at Mem) {
		VADDPS(at, shift, v)
		VMULPS(scale, v, v)
		exp(f, v, spare[0], spare[1])
		VMOVUPS(v, at)
		VADDPS(v, total, total)
	})
	give(f, VADDPS, total, v)
}
