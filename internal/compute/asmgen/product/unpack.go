package main

import (
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// unpacker assembles codes from their planes. Loads are what holds that back, so it
// takes whatever registers a kernel has left: for its constants, and then to keep the
// vector of each plane that serves several steps.
type unpacker struct {
	*Kernel
	table     []byte
	constants map[Mem]reg.VecPhysical
	kept      map[place]*keptVector
}

// place is a plane, by the lowest bit of a code that it holds, and a vector of rows.
type place struct{ bit, vector int }

type keptVector struct {
	register reg.VecPhysical
	at       Mem
}

// newUnpacker must come after the kernel has taken its registers, and before its loops.
func newUnpacker(k *Kernel, layout panel.Layout, vectors int) *unpacker {
	u := &unpacker{Kernel: k, table: layout.Table, constants: map[Mem]reg.VecPhysical{}, kept: map[place]*keptVector{}}
	fields := slices.DeleteFunc(layout.Fields()[0], func(f panel.Field) bool { return f.Bits == 8 })
	var constants []Mem
	for _, field := range fields {
		constants = append(constants, Words(field.Mask))
	}
	if u.table != nil {
		constants = append(constants, u.tableWords())
	}
	for _, at := range constants[:min(len(constants), k.Left())] {
		u.constants[at] = k.Vector()
		VMOVUPS(at, u.constants[at])
	}
	for _, field := range slices.Backward(fields) {
		for vector := range min(vectors, k.Left()) {
			u.kept[place{field.Place, vector}] = &keptVector{register: k.Vector()}
		}
	}
	return u
}

func (u *unpacker) tableWords() Mem { return byteWords(u.table) }

// byteWords returns a table for a byte shuffle.
func byteWords(table []byte) Mem {
	words := make([]uint32, max(4, len(table)/4))
	for code, value := range table {
		words[code/4] |= uint32(value) << (code % 4 * 8)
	}
	return Words(words...)
}

func (u *unpacker) constant(at Mem) Op {
	if v, ok := u.constants[at]; ok {
		return v
	}
	return at
}

// load returns a register that holds a plane's vector: a kept one, or else spare. A
// kept one is known by its address, so the steps that share it must be in one turn of a loop.
func (u *unpacker) load(p place, at Mem, spare reg.VecPhysical) reg.VecPhysical {
	kept := u.kept[p]
	if kept == nil {
		kept = &keptVector{register: spare}
	}
	if kept.at != at {
		kept.at = at
		VMOVUPS(at, kept.register)
	}
	return kept.register
}

// shifted returns v with its 32-bit lanes moved left, or right if by is negative: in dst, unless by is 0.
func shifted(v, dst reg.VecPhysical, by int) reg.VecPhysical {
	switch {
	case by > 0:
		VPSLLD(U8(by), v, dst)
	case by < 0:
		VPSRLD(U8(-by), v, dst)
	default:
		return v
	}
	return dst
}

// unpack assembles one step's codes for a vector of rows in dst, from the unit at the
// given address, and looks them up in the table if there is one.
func (u *unpacker) unpack(fields []panel.Field, vector int, unit Mem, dst, spare reg.VecPhysical) {
	for i, field := range fields {
		part := spare
		if i == 0 {
			part = dst
		}
		bits := u.load(place{field.Place, vector}, unit.Offset(field.Offset), part)
		bits = shifted(bits, part, field.Place-field.Shift)
		switch mask := u.constant(Words(field.Mask)); {
		case field.Bits == 8:
		case i == 0:
			VANDPS(mask, bits, dst)
		case u.Level == AVX512:
			VPTERNLOGD(U8(0xf8), mask, bits, dst) // dst | bits & mask
		default:
			VPAND(mask, bits, part)
			VPOR(part, dst, dst)
		}
	}
	if u.table == nil {
		return
	}
	table, ok := u.constants[u.tableWords()]
	if !ok {
		table = spare
		VMOVUPS(u.tableWords(), table)
	}
	VPSHUFB(dst, table, dst)
}

// copyHeader copies what comes before a block's codes, and moves both pointers past it.
func copyHeader(k *Kernel, layout panel.Layout, dst, src reg.Register, v reg.VecPhysical) {
	for at := 0; at < layout.CodesAt; at += k.Bytes() {
		VMOVUPS(At(src, at), v)
		VMOVUPS(v, At(dst, at))
	}
	Advance(layout.CodesAt, src, dst)
}

// widener copies blocks from a layout to its Wide form.
func widener(level Level, t gguf.Type, layout panel.Layout) string {
	k, name := level.Begin("widen"+listing.Title(t), "func(dst, src *byte, blocks int)")
	dst, src := Integer("dst"), Integer("src")
	v, spare := k.Vector(), k.Vector()
	u := newUnpacker(k, layout, panel.VectorBytes/k.Bytes())
	k.Loop(Integer("blocks"), 1, func() {
		prefetch(At(src, panel.Ahead), layout.CodesAt)
		copyHeader(k, layout, dst, src, v)
		k.Repeat(layout.Size/panel.Unit, func() {
			prefetch(At(src, panel.Ahead), layout.UnitBytes)
			for step, fields := range layout.Fields() {
				for at := 0; at < panel.VectorBytes; at += k.Bytes() {
					u.unpack(fields, at/k.Bytes(), At(src, at), v, spare)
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
