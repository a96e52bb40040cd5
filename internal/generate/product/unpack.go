package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/generate/x86"
	"github.com/zenlm/zq/internal/matrix/panel"
)

// unpack assembles one step's codes in dst, from the unit at the given address, and
// looks them up in the table if there is one.
func unpack(k *Kernel, fields []panel.Field, table []byte, unit Mem, dst, spare reg.VecPhysical) {
	for i, field := range fields {
		part := spare
		if i == 0 {
			part = dst
		}
		VMOVUPS(unit.Offset(field.Offset), part)
		if shift := field.Shift - field.Place; shift > 0 {
			VPSRLD(U8(shift), part, part)
		} else if shift < 0 {
			VPSLLD(U8(-shift), part, part)
		}
		switch mask := Words(field.Mask); {
		case field.Bits == 8:
		case i == 0:
			VANDPS(mask, dst, dst)
		case k.Level == AVX512:
			VPTERNLOGD(U8(0xf8), mask, part, dst) // dst | part & mask
		default:
			VPAND(mask, part, part)
			VPOR(part, dst, dst)
		}
	}
	if table != nil {
		var words [4]uint32
		for code, value := range table {
			words[code/4] |= uint32(value) << (code % 4 * 8)
		}
		VMOVUPS(Words(words[:]...), spare)
		VPSHUFB(dst, spare, dst)
	}
}

// widener copies blocks from a layout to its Wide form.
func widener(level Level, t gguf.Type, layout panel.Layout) string {
	k, name := level.Begin("widen"+title(t), "func(dst, src *byte, blocks int)")
	dst, src := Integer("dst"), Integer("src")
	v, spare := k.Vector(), k.Vector()
	k.Loop(Integer("blocks"), 1, func() {
		prefetch(At(src, panel.Ahead), layout.CodesAt)
		for at := 0; at < layout.CodesAt; at += k.Bytes() {
			VMOVUPS(At(src, at), v)
			VMOVUPS(v, At(dst, at))
		}
		Advance(layout.CodesAt, src, dst)
		k.Repeat(layout.Size/panel.Unit, func() {
			prefetch(At(src, panel.Ahead), layout.UnitBytes)
			for step, fields := range layout.Fields() {
				for at := 0; at < panel.VectorBytes; at += k.Bytes() {
					unpack(k, fields, layout.Table, At(src, at), v, spare)
					VMOVUPS(v, At(dst, step*panel.VectorBytes+at))
				}
			}
			Advance(layout.UnitBytes, src)
			Advance(layout.Wide().UnitBytes, dst)
		})
	})
	k.End()
	return name
}
