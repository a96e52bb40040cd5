package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

func stream(f *Kernel) {
	x, ahead, v := Integer("x"), Integer("ahead"), f.Vector()
	f.Loop(Integer("lines"), 1, func() {
		PREFETCHT0(At(x, 0).Idx(ahead, 1))
		VMOVUPS(At(x, 0), v)
		Advance(64, x)
	})
}

func spin(f *Kernel, product func(x, sum reg.VecPhysical)) {
	v := f.Vectors(1 + listing.SpinRegisters)
	Zero(v...)
	f.Loop(Integer("turns"), 1, func() {
		for _, sum := range v[1:] {
			product(v[0], sum)
		}
	})
}

func spinIntegers(f *Kernel) {
	spare := f.Vector()
	spin(f, func(x, sum reg.VecPhysical) {
		if f.Level == AVX512 {
			VPDPBUSD(x, x, sum)
		} else {
			VPMADDUBSW(x, x, spare)
			VPADDW(spare, sum, sum)
		}
	})
}

func spinFloats(f *Kernel) { spin(f, func(x, sum reg.VecPhysical) { VFMADD231PS(x, x, sum) }) }
