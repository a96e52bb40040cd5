package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

const lanesBytes = 64 // simd.Lanes

// grid is a register's worth of a simd.Trial's grids.
type grid struct {
	*Kernel
	step, minimum, inverse reg.VecPhysical
	nearest                func(q, spare reg.VecPhysical) // moves q to one of the grid's integers
}

func newRange(f *Kernel) grid {
	low, high := f.Broadcast("low"), f.Broadcast("high")
	return grid{f, f.Vector(), f.Vector(), f.Vector(), func(q, _ reg.VecPhysical) {
		VMAXPS(low, q, q)
		VMINPS(high, q, q)
		f.Round(q, q)
	}}
}

// newLadder rounds to a simd.Ladder.
func newLadder(f *Kernel) grid {
	const rungs, boundsAt = 16, 64
	ladder, v, mask := Integer("ladder"), f.Vector(), f.Vector()
	return grid{f, f.Vector(), f.Vector(), f.Vector(), func(q, spare reg.VecPhysical) {
		VMOVAPS(q, v)
		VBROADCASTSS(At(ladder, 0), q)
		for i := 1; i < rungs; i++ {
			VBROADCASTSS(At(ladder, boundsAt+4*i), spare)
			f.Less(spare, v, mask)
			VBROADCASTSS(At(ladder, 4*i), spare)
			f.Choose(mask, spare, q)
		}
	}}
}

func (g grid) load(trial Mem, spare reg.VecPhysical) {
	const lessThan = U8(1)
	VMOVUPS(trial, g.step)
	VMOVUPS(trial.Offset(lanesBytes), g.minimum)
	VMOVUPS(Float(1), g.inverse)
	VDIVPS(g.step, g.inverse, g.inverse)
	VMULPS(g.step, g.step, spare)
	if g.Level == AVX512 {
		VCMPPS(lessThan, Float(0x1p-80), spare, reg.K1)
		VPMOVM2D(reg.K1, spare)
	} else {
		VCMPPS(lessThan, Float(0x1p-80), spare, spare)
	}
	VANDNPS(g.inverse, spare, g.inverse)
}

// round leaves the nearest integer in q and the residual in r.
func (g grid) round(x Mem, q, r, spare reg.VecPhysical) {
	VADDPS(x, g.minimum, r)
	VMULPS(g.inverse, r, q)
	g.nearest(q, spare)
	VMULPS(g.step, q, spare)
	VSUBPS(spare, r, r)
}

func try(newGrid func(*Kernel) grid) func(*Kernel) {
	return func(f *Kernel) { newGrid(f).try() }
}

// try is simd.Trial.Run, operation for operation: nothing here may be fused.
func (g grid) try() {
	f := g.Kernel
	r, q, weighted, term := f.Vector(), f.Vector(), f.Vector(), f.Vector()
	sums := f.Vectors(5)
	loss, sumRQ, sumR, sumQQ, sumQ := sums[0], sums[1], sums[2], sums[3], sums[4]
	addProduct := func(factor, total reg.VecPhysical) {
		VMULPS(factor, weighted, term)
		VADDPS(term, total, total)
	}

	trial := Integer("trial")
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		g.load(At(trial, offset), term)
		Zero(sums...)

		x, weights := Integer("x"), Integer("weights")
		f.Loop(Integer("n"), 1, func() {
			g.round(At(x, offset), q, r, term)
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
