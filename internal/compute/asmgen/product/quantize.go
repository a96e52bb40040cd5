package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/asmgen/stock"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// inputForm is a variant of a layout's input block, and a part of its kernel's name.
type inputForm string

const (
	plainInput inputForm = ""
	// int16Offsets has two offsets for a group: that of the first two columns of its steps, and that of the other two.
	int16Offsets inputForm = "Int16"
	// cellsInterleaved has, in each unit, the first column of all four cells, then the second, and so on.
	cellsInterleaved inputForm = "Interleaved"
)

// quantizer rounds one token's input to a layout's input blocks, stride bytes apart.
func quantizer(t gguf.Type, layout panel.Layout, form inputForm) string {
	k, name := AVX2.Begin("quantize"+string(form)+listing.Title(t), "func(dst *byte, x *float32, blocks, stride int)")
	dst, x, stride := Integer("dst"), Integer("x"), Integer("stride")
	largest, scale, inverse, spare := k.Vector(), k.Vector(), k.Vector(), k.Vector()
	v := k.Vectors(4)
	k.Loop(Integer("blocks"), 1, func() {
		// Compared as integers, a NaN is the largest, and so reaches the output.
		VMOVUPS(Float(panel.LeastInput), largest)
		for at := 0; at < 4*layout.Size; at += k.Bytes() {
			VMOVUPS(At(x, at), spare)
			VPAND(Words(0x7fffffff), spare, spare)
			VPMAXSD(spare, largest, largest)
		}
		k.Reduce(VPMAXSD, largest, spare)
		VDIVSS(Float(127), largest.AsX(), scale.AsX())
		VMOVSS(scale.AsX(), At(dst, layout.InputScaleAt))
		VMOVSS(Float(127), inverse.AsX())
		VDIVSS(largest.AsX(), inverse.AsX(), inverse.AsX())
		VBROADCASTSS(inverse.AsX(), inverse)

		for unit := range layout.Size / panel.Unit {
			for i := range v {
				VMULPS(At(x, 4*panel.Unit*unit+i*k.Bytes()), inverse, v[i])
				VCVTPS2DQ(v[i], v[i])
			}
			VPACKSSDW(v[1], v[0], v[0])
			VPACKSSDW(v[3], v[2], v[2])
			VPACKSSWB(v[2], v[0], v[0])
			// Packing works within each half, so the lower one now has the first four columns of each cell.
			if form == cellsInterleaved {
				VPSHUFB(Words(stock.ByteOrder[:]...), v[0], v[0])
			} else {
				VMOVUPS(Words(0, 4, 1, 5, 2, 6, 3, 7), spare)
				VPERMD(v[0], spare, v[0])
			}
			VMOVUPS(v[0], At(dst, panel.Unit*unit))
			storeSums(layout, form, unit, At(dst, layout.SumsAt), v[0], scale, spare)
		}
		Advance(4*layout.Size, x)
		ADDQ(stride, dst)
	})
	k.End()
	return name
}

// storeSums writes the sums of the groups in one unit's codes.
func storeSums(layout panel.Layout, form inputForm, unit int, at Mem, codes, scale, spare reg.VecPhysical) {
	VMOVUPS(Words(0x01010101), spare)
	VPMADDUBSW(codes, spare, codes)
	factor := uint32(1)
	if layout.Sums == panel.Offsets {
		factor = uint32(uint16(-layout.Bias))
	}
	multiply, add := VPMADDWD, VPADDD
	if form == int16Offsets {
		multiply, add = VPMULLW, VPADDW
	}
	multiply(Words(factor<<16|factor), codes, codes)
	FoldQuarters(add, codes, spare)
	VEXTRACTI128(U8(1), codes, spare.AsX())
	sums := []reg.Register{codes.AsX(), spare.AsX()}
	if layout.Group == panel.Unit {
		add(sums[1], sums[0], sums[0])
		sums = sums[:1]
	}
	for i, sum := range sums {
		switch g := unit*len(sums) + i; layout.Sums {
		case panel.Offsets:
			VMOVD(sum, at.Offset(4*g))
		case panel.Int16Sums:
			VPEXTRW(U8(0), sum, at.Offset(2*g))
		case panel.ScaledSum:
			VCVTDQ2PS(sum, sum)
			VMULSS(scale.AsX(), sum, sum)
			VMOVSS(sum, at)
		}
	}
}
