package main

import (
	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/asmgen/stock"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// keptConstants is how many of a plan's masks have a register. The others are made where they are used.
const keptConstants = 16

// mover runs a stock.Plan on four rows.
type mover struct {
	*Kernel
	rows       [Lanes]R
	slots      [2][]V
	windows    stock.Windows
	word, a, b V
	constants  map[uint32]V
	// By the size of an item: the shuffle that gathers each item's rows, and where the first row's go.
	itemOrders map[int]V
	outputs    map[int]R
}

// transposer makes a panel of stored rows, or returns "" if the type has no plan.
func transposer(f *File, t gguf.Type) string {
	plan, ok := stock.For(t)
	if !ok {
		return ""
	}
	return f.Function("transpose"+listing.Title(t), listing.TransposeSignature, func(k *Kernel) {
		m := newMover(k, plan)
		first, rowBytes, row := k.Integer("stored"), k.Integer("rowBytes"), k.Constant(0)
		k.Repeat(panel.Rows/Lanes, func() {
			dst := k.Integer("dst")
			m.outputs = map[int]R{1: k.Offset(dst, row, 0), 2: k.Offset(dst, row, 1), 4: k.Offset(dst, row, 2)}
			for lane := range m.rows {
				m.rows[lane] = k.Copy(first)
				k.AddIndex(first, rowBytes, 0)
			}
			k.Loop(k.Integer("blocks"), 1, func() {
				for _, w := range plan.Words {
					m.assemble(w)
					m.store(w)
				}
				k.Advance(plan.StoredBytes, m.rows[:]...)
				k.Advance(plan.PanelBytes, m.outputs[1], m.outputs[2], m.outputs[4])
			})
			k.Advance(Lanes, row)
		})
	})
}

func newMover(k *Kernel, plan stock.Plan) *mover {
	m := &mover{
		Kernel: k, slots: [2][]V{k.Vectors(Lanes), k.Vectors(Lanes)}, word: k.Vector(), a: k.Vector(), b: k.Vector(),
		constants:  map[uint32]V{},
		itemOrders: map[int]V{1: k.Words(stock.ByteOrder[:]...), 2: k.Words(stock.HalfOrder[:]...)},
	}
	for _, w := range plan.Words {
		for _, move := range w.Moves {
			if _, ok := m.constants[move.Mask]; !ok && move.NeedsMask() && len(m.constants) < keptConstants {
				m.constants[move.Mask] = k.Words(move.Mask)
			}
		}
	}
	return m
}

// constant returns a register with a word in each lane, which may be b.
func (m *mover) constant(word uint32) V {
	if v, ok := m.constants[word]; ok {
		return v
	}
	m.Fill(m.b, word)
	return m.b
}

// transpose leaves word i of a window in dst[i], with a row in each lane.
func (m *mover) transpose(dst []V, window int) {
	for lane, v := range dst {
		m.Load(v, Bytes, m.rows[lane], window)
	}
	m.Do(ZIP1, m.a, dst[0], dst[1])
	m.Do(ZIP2, m.b, dst[0], dst[1])
	m.Do(ZIP1, dst[1], dst[2], dst[3])
	m.Do(ZIP2, dst[3], dst[2], dst[3])
	m.Do(ZIP1Halves, dst[0], m.a, dst[1])
	m.Do(ZIP2Halves, dst[1], m.a, dst[1])
	m.Do(ZIP1Halves, dst[2], m.b, dst[3])
	m.Do(ZIP2Halves, dst[3], m.b, dst[3])
}

func (m *mover) assemble(w stock.Word) {
	if len(w.Moves) == 0 {
		m.Zero(m.word)
	}
	for i, move := range w.Moves {
		slot, load := m.windows.Slot(move.Window, len(m.slots))
		if load {
			m.transpose(m.slots[slot], move.Window)
		}
		bits, part := m.slots[slot][move.Index], m.a
		if i == 0 {
			part = m.word
		}
		if move.Shift != 0 || !move.NeedsMask() {
			m.Shift(part, bits, 32, move.Shift)
			bits = part
		}
		if move.NeedsMask() {
			m.Do(AND, part, bits, m.constant(move.Mask))
		}
		if i > 0 {
			m.Do(ORR, m.word, m.word, part)
		}
	}
	if w.Flip != 0 {
		m.Do(EOR, m.word, m.word, m.constant(w.Flip))
	}
	if w.Exponent {
		m.Do(ADD, m.a, m.word, m.constant(1<<32-1))
		m.Do(ADD, m.word, m.word, m.constant(1))
		m.Shift(m.a, m.a, 32, 7)
		m.Shift(m.word, m.word, 32, 5)
		m.Do(SMAX, m.word, m.word, m.a)
	}
}

func (m *mover) store(w stock.Word) {
	if order, ok := m.itemOrders[w.ItemBytes]; ok {
		m.Do(TBL, m.word, m.word, order)
	}
	for item, place := range w.Places {
		if item > 0 {
			m.Rotate(m.word, Lanes*w.ItemBytes)
		}
		m.Store(m.word, Lanes*w.ItemBytes, m.outputs[w.ItemBytes], place)
	}
}
