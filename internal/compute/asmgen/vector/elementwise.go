package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// each loops over the argument n a register at a time. body gets the current
// place in each of the named float32 arrays.
func each(f *Kernel, names []string, body func(at []Mem)) {
	var pointers []reg.Register
	var at []Mem
	for _, name := range names {
		pointers = append(pointers, Integer(name))
		at = append(at, At(pointers[len(at)], 0))
	}
	f.Loop(Integer("n"), f.Lanes, func() {
		body(at)
		Advance(f.Bytes(), pointers...)
	})
}

func give(f *Kernel, fold func(...Op), v, spare reg.VecPhysical) {
	f.Reduce(fold, v, spare)
	Result(v)
}

func combine(operation func(...Op)) func(*Kernel) {
	return func(f *Kernel) {
		v := f.Vector()
		each(f, []string{"dst", "x"}, func(at []Mem) {
			VMOVUPS(at[0], v)
			operation(at[1], v, v)
			VMOVUPS(v, at[0])
		})
	}
}

func addSquares(f *Kernel) {
	v := f.Vector()
	each(f, []string{"dst", "x"}, func(at []Mem) {
		VMOVUPS(at[1], v)
		VFMADD213PS(at[0], v, v)
		VMOVUPS(v, at[0])
	})
}

func multiplyAdd(f *Kernel) {
	sum, v := f.Vector(), f.Vector()
	each(f, []string{"dst", "x", "y"}, func(at []Mem) {
		VMOVUPS(at[0], sum)
		VMOVUPS(at[1], v)
		VFMADD231PS(at[2], v, sum)
		VMOVUPS(sum, at[0])
	})
}

func affine(f *Kernel) {
	shift, scale, v := f.Broadcast("shift"), f.Broadcast("scale"), f.Vector()
	each(f, []string{"dst", "x"}, func(at []Mem) {
		VADDPS(at[1], shift, v)
		VMULPS(scale, v, v)
		VMOVUPS(v, at[0])
	})
}

func dot(f *Kernel) {
	total, v := f.Vector(), f.Vector()
	Zero(total)
	each(f, []string{"x", "y"}, func(at []Mem) {
		VMOVUPS(at[0], v)
		VFMADD231PS(at[1], v, total)
	})
	give(f, VADDPS, total, v)
}

func sum(f *Kernel) {
	total := f.Vector()
	Zero(total)
	each(f, []string{"x"}, func(at []Mem) { VADDPS(at[0], total, total) })
	give(f, VADDPS, total, f.Vector())
}

func rotateAdjacent(f *Kernel) {
	v, partner := f.Vector(), f.Vector()
	each(f, []string{"x", "cos", "sin"}, func(at []Mem) {
		VMOVUPS(at[0], v)
		VPSHUFD(U8(0xb1), v, partner)
		VMULPS(at[1], v, v)
		VFMADD231PS(at[2], partner, v)
		VMOVUPS(v, at[0])
	})
}

func rotateHalves(f *Kernel) {
	x, y, v := f.Vector(), f.Vector(), f.Vector()
	each(f, []string{"x", "y", "cos", "sin"}, func(at []Mem) {
		VMOVUPS(at[0], x)
		VMOVUPS(at[1], y)
		VMULPS(at[2], x, v)
		VFNMADD231PS(at[3], y, v)
		VMOVUPS(v, at[0])
		VMULPS(at[2], y, v)
		VFMADD231PS(at[3], x, v)
		VMOVUPS(v, at[1])
	})
}

func magnitude(f *Kernel) {
	largest, v := f.Vector(), f.Vector()
	Zero(largest)
	each(f, []string{"x"}, func(at []Mem) {
		VMOVUPS(at[0], v)
		VANDPS(Words(0x7fffffff), v, v)
		VPMAXSD(v, largest, largest)
	})
	give(f, VPMAXSD, largest, v)
}

func widen(load func(...Op)) func(*Kernel) {
	return func(f *Kernel) {
		halves, v := Integer("x"), f.Vector()
		each(f, []string{"dst"}, func(at []Mem) {
			load(At(halves, 0), v)
			VMOVUPS(v, at[0])
			Advance(f.Bytes()/2, halves)
		})
	}
}

func toHalves(f *Kernel) {
	halves, v := Integer("dst"), f.Vector()
	each(f, []string{"x"}, func(at []Mem) {
		VMOVUPS(at[0], v)
		VCVTPS2PH(U8(0), v, At(halves, 0))
		Advance(f.Bytes()/2, halves)
	})
}
