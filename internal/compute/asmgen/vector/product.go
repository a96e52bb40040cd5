package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

const rowBytes = 4 * runWidth

// squareProduct adds aᵀb to a square. It keeps two vectors of a few rows of that in
// registers, and makes as many passes as cover it.
type squareProduct struct {
	*Kernel
	unrolled int // n is a multiple of this
	skipped  int // bytes at the start of a and of b
	// load, if not nil, reads b's words.
	load       func(from Mem, column reg.VecPhysical)
	accumulate func(column, value, sum reg.VecPhysical)
	scale      scaler
}

// scaler loads what a sum is multiplied by. row is the pass's first, in bytes of floats.
type scaler func(sum, dst reg.VecPhysical, row reg.Register, rowOffset, columnOffset int)

func addProduct(f *Kernel) {
	factor := f.Broadcast("factor")
	squareProduct{
		Kernel: f, unrolled: 1,
		accumulate: func(column, value, sum reg.VecPhysical) { VFMADD231PS(column, value, sum) },
		scale:      func(_, dst reg.VecPhysical, _ reg.Register, _, _ int) { VMOVAPS(factor, dst) },
	}.write()
}

// addInt16Product is addProduct for words that hold two 16-bit integers each.
func addInt16Product(f *Kernel) {
	scale := bySteps(Integer("aSteps"), Integer("bSteps"))
	squareProduct{Kernel: f, unrolled: 4, accumulate: f.DotInt16(), scale: scale}.write()
}

// bySteps is for sums of integers.
func bySteps(aSteps, bSteps reg.Register) scaler {
	return func(sum, dst reg.VecPhysical, row reg.Register, rowOffset, columnOffset int) {
		VCVTDQ2PS(sum, sum)
		VBROADCASTSS(At(aSteps, rowOffset).Idx(row, 1), dst)
		VMULPS(At(bSteps, columnOffset), dst, dst)
	}
}

func (p squareProduct) write() {
	if p.load == nil {
		p.load = func(from Mem, column reg.VecPhysical) { VMOVUPS(from, column) }
	}
	// Eight sums are too few to hide an instruction's latency, so AVX2 takes six rows where it can.
	passes := map[Level][]struct{ count, rows int }{AVX2: {{4, 6}, {2, 4}}, AVX512: {{4, 8}}}[p.Level]
	value, columns, all := p.Vector(), p.Vectors(2), p.Vectors(2*passes[0].rows)
	for offset := 0; offset < rowBytes; offset += 2 * p.Bytes() {
		out, first := Integer("out"), Copy(I32(0))
		for _, pass := range passes {
			p.Repeat(pass.count, func() {
				for line := 0; offset == 0 && line < pass.rows*rowBytes; line += 64 {
					PREFETCHT0(At(out, line))
				}
				sums := all[:2*pass.rows]
				p.sum(sums, columns, value, first, offset)
				for i, sum := range sums {
					column := offset + i%2*p.Bytes()
					p.scale(sum, value, first, i/2*4, column)
					VFMADD213PS(At(out, i/2*rowBytes+column), value, sum)
					VMOVUPS(sum, At(out, i/2*rowBytes+column))
				}
				Advance(pass.rows*rowBytes, out)
				Advance(4*pass.rows, first)
			})
		}
	}
}

// sum computes one pass, whose first row and column are given in bytes.
func (p squareProduct) sum(sums, columns []reg.VecPhysical, value reg.VecPhysical, first reg.Register, offset int) {
	a, b := Integer("a"), Integer("b")
	ADDQ(first, a)
	Zero(sums...)
	p.Loop(Integer("n"), p.unrolled, func() {
		for at := p.skipped; at < p.skipped+p.unrolled*rowBytes; at += rowBytes {
			for i, column := range columns {
				p.load(At(b, at+offset+i*p.Bytes()), column)
			}
			for row := range len(sums) / 2 {
				VBROADCASTSS(At(a, at+4*row), value)
				for i, column := range columns {
					p.accumulate(column, value, sums[2*row+i])
				}
			}
		}
		Advance(p.unrolled*rowBytes, a, b)
	})
}
