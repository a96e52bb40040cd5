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

// strip addresses the current block in each of panel.Strip stored rows.
type strip struct {
	upper, lower, stride, triple reg.Register
}

// rowBytesOf returns the size of a row of the argument blocks.
func rowBytesOf(storedBytes int) reg.Register {
	size := GP64()
	IMUL3Q(I32(storedBytes), Integer("blocks"), size)
	return size
}

func newStrip(row, rowBytes reg.Register) strip {
	s := strip{upper: Copy(row), lower: GP64(), stride: rowBytes, triple: GP64()}
	IMULQ(s.stride, s.upper)
	ADDQ(Integer("stored"), s.upper)
	LEAQ(Mem{Base: s.upper, Index: s.stride, Scale: 4}, s.lower)
	LEAQ(Mem{Base: s.stride, Index: s.stride, Scale: 2}, s.triple)
	return s
}

func (s strip) at(row, offset int) Mem {
	at := At(s.upper, offset)
	if row >= 4 {
		at = At(s.lower, offset)
	}
	return [...]Mem{at, at.Idx(s.stride, 1), at.Idx(s.stride, 2), at.Idx(s.triple, 1)}[row%4]
}

// mover runs a stock.Plan on a strip.
type mover struct {
	slots         [][]reg.VecPhysical
	windows       stock.Windows
	word, a, b    reg.VecPhysical
	byteItemOrder reg.VecPhysical
}

// newMover uses the registers only within each call, so that its caller may use them in between.
func newMover(registers []reg.VecPhysical) *mover {
	r := registers
	return &mover{word: r[0], a: r[1], b: r[2], byteItemOrder: r[3], slots: [][]reg.VecPhysical{r[4:8], r[8:12]}}
}

// transpose leaves word i of a window in dst[i], with a row in each lane.
func (m *mover) transpose(dst []reg.VecPhysical, at func(row int) Mem) {
	for row, v := range dst {
		VMOVDQU(at(row), v.AsX())
		VINSERTI128(U8(1), at(row+4), v, v)
	}
	transposeQuarters(dst, m.a, m.b)
}

// transposeQuarters transposes the 32-bit words of four registers, within each 16 bytes. It spoils a and b.
func transposeQuarters(v []reg.VecPhysical, a, b reg.VecPhysical) {
	VPUNPCKLDQ(v[1], v[0], a)
	VPUNPCKHDQ(v[1], v[0], b)
	VPUNPCKLDQ(v[3], v[2], v[1])
	VPUNPCKHDQ(v[3], v[2], v[3])
	VPUNPCKLQDQ(v[1], a, v[0])
	VPUNPCKHQDQ(v[1], a, v[1])
	VPUNPCKLQDQ(v[3], b, v[2])
	VPUNPCKHQDQ(v[3], b, v[3])
}

// assemble leaves a word in m.word.
func (m *mover) assemble(w stock.Word, rows strip) {
	if len(w.Moves) == 0 {
		Zero(m.word)
	}
	for i, move := range w.Moves {
		slot, load := m.windows.Slot(move.Window, len(m.slots))
		if load {
			m.transpose(m.slots[slot], func(row int) Mem { return rows.at(row, move.Window) })
		}
		bits, part := m.slots[slot][move.Index], m.a
		if i == 0 {
			part = m.word
		}
		bits = shifted(bits, part, move.Shift)
		if move.NeedsMask() {
			VPAND(Words(move.Mask), bits, part)
			bits = part
		}
		if i > 0 {
			VPOR(bits, m.word, m.word)
		} else if bits != m.word {
			VMOVDQA(bits, m.word)
		}
	}
	if w.Flip != 0 {
		VPXOR(Words(w.Flip), m.word, m.word)
	}
	if w.Exponent {
		VPSUBD(Words(1), m.word, m.a)
		VPADDD(Words(1), m.word, m.b)
		VPMAXSD(shifted(m.a, m.a, 7), shifted(m.b, m.b, 5), m.word)
	}
}

// gatherHalves leaves the low halves of m.word's lanes in its lower 16 bytes, and the high halves in its upper ones.
func (m *mover) gatherHalves() {
	VPSHUFB(Words(stock.HalfOrder[:]...), m.word, m.word)
	VPERMQ(U8(0xd8), m.word, m.word)
}

// run writes a strip's part of the block at dst. row is the number of the strip's first.
func (m *mover) run(words []stock.Word, rows strip, dst, row reg.Register) {
	m.windows = stock.Windows{}
	for _, w := range words {
		m.assemble(w, rows)
		place := func(item int) Mem { return At(dst, w.Places[item]).Idx(row, uint8(w.ItemBytes)) }
		switch w.ItemBytes {
		case 4:
			VMOVDQU(m.word, place(0))
		case 2:
			m.gatherHalves()
			VMOVDQU(m.word.AsX(), place(0))
			if len(w.Places) > 1 {
				VEXTRACTI128(U8(1), m.word, place(1))
			}
		default:
			VPSHUFB(Words(stock.ByteOrder[:]...), m.word, m.word)
			VMOVDQU(Words(0, 4, 1, 5, 2, 6, 3, 7), m.byteItemOrder)
			VPERMD(m.word, m.byteItemOrder, m.word)
			VEXTRACTI128(U8(1), m.word, m.a.AsX())
			for i, half := range []reg.VecPhysical{m.word, m.a} {
				VMOVLPS(half.AsX(), place(2*i))
				VMOVHPS(half.AsX(), place(2*i+1))
			}
		}
	}
}

// eachStoredBlock writes the loops of a kernel that reads a panel's stored rows, and ends it. Rows lie one after
// another, so a pointer that moves on by a strip's blocks at each turn passes all of them, and prefetches.
func eachStoredBlock(k *Kernel, storedBytes int, rowBytes reg.Register,
	begin func(), block func(rows strip, row reg.Register), end func(row reg.Register),
) {
	row := Copy(I32(0))
	top := k.Label()
	rows, next := newStrip(row, rowBytes), Integer("ahead")
	ADDQ(rows.upper, next)
	begin()
	k.Loop(Integer("blocks"), 1, func() {
		prefetch(At(next, 0), panel.Strip*storedBytes)
		block(rows, row)
		Advance(panel.Strip*storedBytes, next)
		Advance(storedBytes, rows.upper, rows.lower)
	})
	end(row)
	Advance(panel.Strip, row)
	CMPQ(row, I32(panel.Rows))
	JL(top)
	k.End()
}

// eachPanelBlock is eachStoredBlock for a kernel that fills a panel.
func eachPanelBlock(k *Kernel, storedBytes, panelBytes int, block func(rows strip, dst, row reg.Register)) {
	var dst reg.Register
	begin := func() { dst = Integer("dst") }
	eachStoredBlock(k, storedBytes, Integer("rowBytes"), begin, func(rows strip, row reg.Register) {
		block(rows, dst, row)
		Advance(panelBytes, dst)
	}, func(reg.Register) {})
}

// transposer makes a panel of stored rows, or returns "" if the type has no plan.
func transposer(t gguf.Type) string {
	plan, ok := stock.For(t)
	if !ok {
		return ""
	}
	k, name := AVX2.Begin("transpose"+listing.Title(t), "func"+listing.TransposeSignature)
	m := newMover(k.Vectors(12))
	eachPanelBlock(k, plan.StoredBytes, plan.PanelBytes, func(rows strip, dst, row reg.Register) {
		m.run(plan.Words, rows, dst, row)
	})
	return name
}
