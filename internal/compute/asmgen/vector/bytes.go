package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

const byteHeaderBytes = listing.ByteHeader * rowBytes

func toBytes(f *Kernel) {
	scales, sums, word, v := f.Vectors(2), f.Vectors(2), f.Vector(), f.Vector()
	stride := Integer("stride")
	SHLQ(U8(2), stride)
	Zero(scales...)
	Zero(sums...)
	x := Integer("x")
	f.Loop(Integer("rows"), 1, func() {
		for i, largest := range scales {
			VMOVUPS(At(x, i*f.Bytes()), v)
			VPANDD(Words(0x7fffffff), v, v)
			VPMAXUD(v, largest, largest) // as integers, so that a NaN wins
		}
		ADDQ(stride, x)
	})
	header := Integer("dst")
	for i, scale := range scales {
		VMULPS(Float(1.0/127), scale, scale)
		VMOVUPS(scale, At(header, i*f.Bytes()))
		VMAXPS(Float(0x1p-100), scale, scale)
		VMOVUPS(Float(1), v)
		VDIVPS(scale, v, scale)
	}

	dst, x := Integer("dst"), Integer("x")
	f.Loop(Integer("rows"), 4, func() {
		for i, scale := range scales {
			row := Copy(x)
			for place := range 4 {
				VMULPS(At(row, i*f.Bytes()), scale, v)
				VCVTPS2DQ(v, v)
				VPADDD(v, sums[i], sums[i])
				if place == 0 {
					VMOVAPS(v, word)
				} else {
					VPSLLD(U8(8*place), v, v)
					VPTERNLOGD(U8(0xe4), Words(1<<(8*place)-1), v, word) // word where the mask is set, else v
				}
				ADDQ(stride, row)
			}
			VMOVUPS(word, At(dst, byteHeaderBytes+i*f.Bytes()))
		}
		LEAQ(At(x, 0).Idx(stride, 4), x)
		Advance(rowBytes, dst)
	})
	for i, sum := range sums {
		VPSLLD(U8(7), sum, sum)
		VMOVUPS(sum, At(header, rowBytes+i*f.Bytes()))
	}
}

// addByteProduct adds 128 to b's bytes, since VPDPBUSD wants one side unsigned. a's header has what that adds.
func addByteProduct(f *Kernel) {
	aHeader, bHeader, flip := Integer("a"), Integer("b"), f.Vector()
	VMOVUPS(Words(0x80808080), flip)
	squareProduct{
		Kernel: f, unrolled: 1, skipped: byteHeaderBytes,
		load:       func(from Mem, column reg.VecPhysical) { VPXORD(from, flip, column) },
		accumulate: func(column, value, sum reg.VecPhysical) { VPDPBUSD(value, column, sum) },
		scale: func(sum, dst reg.VecPhysical, row reg.Register, rowOffset, columnOffset int) {
			VPBROADCASTD(At(aHeader, rowBytes+rowOffset).Idx(row, 1), dst)
			VPSUBD(dst, sum, sum)
			bySteps(aHeader, bHeader)(sum, dst, row, rowOffset, columnOffset)
		},
	}.write()
}
