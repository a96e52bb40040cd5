// Package stock finds out where the bits of a stored GGUF block go in a panel. It flips each bit and looks at what
// quantblock and panel make of that, so the kernels that read stored blocks need no description of their own.
package stock

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math/bits"
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// WindowBytes is how much of each row a kernel transposes at once.
const WindowBytes = 16

// Plan makes one row's part of a panel's block from a stored block. A kernel runs it with a row in each 32-bit lane.
type Plan struct {
	StoredBytes, PanelBytes int
	// Words are in an order in which those that read the same windows are neighbours.
	Words []Word
}

// Word is 32 bits of a row in a panel: the OR of its moves, and then an XOR with Flip.
type Word struct {
	Moves []Move
	Flip  uint32
	// Exponent says that the moves give MXFP4's byte e, and the word is max((e-1)<<7, (e+1)<<5).
	Exponent bool
	// The word is cut into items of ItemBytes, each of which goes to an array of [row] items at one of Places.
	ItemBytes int
	Places    []int
}

// Move takes word number Index of the window at some byte of the stored block, shifts it left, or for a negative
// Shift right, and keeps the bits of Mask.
type Move struct {
	Window, Index, Shift int
	Mask                 uint32
}

// ByteOrder and HalfOrder are the byte shuffles that take four rows' words to their items, each with its rows together.
var (
	ByteOrder = [4]uint32{0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703}
	HalfOrder = [4]uint32{0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a}
)

// For returns the plan for a type, or false if its blocks are under a window's size, or its panels are more than
// its bits in another order.
func For(t gguf.Type) (Plan, bool) {
	if quantblock.IsFloat(t) {
		return floats(t), true
	}
	f := quantblock.Lookup(t)
	if f == nil || t.BlockBytes() < WindowBytes || t.BlockSize() != f.Size || IsCodebook(f) {
		return Plan{}, false
	}
	l := panel.Of(f.Grid)
	words := headerWords(l)
	for at := l.CodesAt; at < l.Bytes; at += panel.VectorBytes {
		words = append(words, Word{ItemBytes: 4, Places: []int{at}})
	}
	return prober{f, l}.plan(words)
}

// floats takes a unit for a block.
func floats(t gguf.Type) Plan {
	size := t.BlockBytes()
	p := Plan{StoredBytes: panel.Unit * size, PanelBytes: panel.Rows * panel.Unit * size}
	for at := 0; at < p.StoredBytes; at += 4 {
		move := Move{Window: at / WindowBytes * WindowBytes, Index: at % WindowBytes / 4, Mask: 1<<32 - 1}
		w := Word{Moves: []Move{move}, ItemBytes: size}
		for item := at; item < at+4; item += size {
			w.Places = append(w.Places, item*panel.Rows)
		}
		p.Words = append(p.Words, w)
	}
	return p
}

// Header returns the plan for all of a block but its codes.
func Header(f *quantblock.Format) Plan {
	l := panel.Of(f.Grid)
	p, ok := prober{f, l}.plan(headerWords(l))
	if !ok {
		panic("the scales of " + f.Type.String() + " are not bits of its block")
	}
	return p
}

// headerWords returns the words before the codes, without their moves. The first has D.
func headerWords(l panel.Layout) []Word {
	words := []Word{{ItemBytes: 2, Places: []int{0}, Exponent: l.BF16Scale}}
	if l.HasMin {
		words[0].Places = append(words[0].Places, l.DMinAt)
	}
	for g := 0; g+4 <= l.Groups(); g += 4 {
		if !l.Nibbles {
			places := []int{l.ScaleAt(g, 0), l.ScaleAt(g+1, 0), l.ScaleAt(g+2, 0), l.ScaleAt(g+3, 0)}
			words = append(words, Word{ItemBytes: 1, Places: places})
		}
		if l.HasMin {
			words = append(words, Word{ItemBytes: 2, Places: []int{l.MinAt(g, 0), l.MinAt(g+2, 0)}})
		}
	}
	return words
}

type prober struct {
	format *quantblock.Format
	layout panel.Layout
}

// withBits returns a stored block in which only some bits are set.
func withBits(f *quantblock.Format, set ...int) []byte {
	stored := make([]byte, f.Type.BlockBytes())
	for _, bit := range set {
		stored[bit/8] |= 1 << (bit % 8)
	}
	return stored
}

// values returns the words' true values for a stored block.
func (p prober) values(words []Word, stored []byte) []uint32 {
	var b quantblock.Block
	p.format.Unpack(stored, &b)
	packed := make([]byte, p.layout.Bytes)
	p.layout.Put(packed, 0, &b, new(p.layout.Fields()))
	values := make([]uint32, len(words))
	for i, w := range words {
		var word [4]byte
		for item, place := range w.Places {
			copy(word[item*w.ItemBytes:], packed[place:][:w.ItemBytes])
		}
		values[i] = binary.LittleEndian.Uint32(word[:])
	}
	return values
}

// plan tries each offset at which the windows may start, since a block's parts are not aligned.
func (p prober) plan(words []Word) (best Plan, ok bool) {
	size := p.format.Type.BlockBytes()
	zero, changes := p.values(words, withBits(p.format)), make([][]uint32, 8*size)
	for bit := range changes {
		changes[bit] = p.values(words, withBits(p.format, bit))
		for i, w := range words {
			changes[bit][i] ^= zero[i]
			if w.Exponent && changes[bit][i] != 0 {
				changes[bit][i] = 1 << (bit % 8)
			}
		}
	}
	for phase := range WindowBytes {
		candidate := Plan{StoredBytes: size, PanelBytes: p.layout.Bytes}
		for i, w := range words {
			if !w.Exponent {
				w.Flip = zero[i]
			}
			for bit := range changes {
				w.add(bit, changes[bit][i], phase, size)
			}
			candidate.Words = append(candidate.Words, w)
		}
		if phase == 0 || candidate.cost() < best.cost() {
			best = candidate
		}
	}
	ok = p.agrees(best.Words)
	slices.SortStableFunc(best.Words, func(a, b Word) int { return cmp.Compare(a.firstWindow(), b.firstWindow()) })
	return best, ok
}

// add has a stored bit go to some bits of the word. No window reaches outside the block, which may end a file.
func (w *Word) add(bit int, targets uint32, phase, size int) {
	window := bit/8 - (bit/8+WindowBytes-phase)%WindowBytes
	window = min(max(window, 0), size-WindowBytes)
	within := bit - 8*window
	for ; targets != 0; targets &= targets - 1 {
		target := bits.TrailingZeros32(targets)
		move := Move{Window: window, Index: within / 32, Shift: target - within%32}
		index := slices.IndexFunc(w.Moves, func(m Move) bool {
			m.Mask = 0
			return m == move
		})
		if index < 0 {
			index, w.Moves = len(w.Moves), append(w.Moves, move)
		}
		w.Moves[index].Mask |= 1 << target
	}
}

func (w *Word) firstWindow() int {
	if len(w.Moves) == 0 {
		return 0
	}
	return w.Moves[0].Window
}

// cost is about the number of instructions.
func (p Plan) cost() int {
	const window, move = 20, 3
	moves, windows := 0, map[int]bool{}
	for _, w := range p.Words {
		moves += len(w.Moves)
		for _, m := range w.Moves {
			windows[m.Window] = true
		}
	}
	return window*len(windows) + move*moves
}

func (p prober) agrees(words []Word) bool {
	stored, random := withBits(p.format), rand.NewChaCha8([32]byte(bytes.Repeat([]byte{1}, 32)))
	for range 64 {
		_, _ = random.Read(stored) // it cannot fail
		for i, want := range p.values(words, stored) {
			if words[i].value(stored) != want {
				return false
			}
		}
	}
	return true
}

func (w *Word) value(stored []byte) (value uint32) {
	for _, m := range w.Moves {
		word := binary.LittleEndian.Uint32(stored[m.Window+4*m.Index:])
		value |= word << max(m.Shift, 0) >> max(-m.Shift, 0) & m.Mask
	}
	if e := int32(value); w.Exponent {
		return uint32(max((e-1)<<7, (e+1)<<5))
	}
	return value ^ w.Flip
}

// NeedsMask reports whether the shift leaves any bits that are not wanted.
func (m Move) NeedsMask() bool {
	return m.Mask != uint32(1<<32-1)<<max(m.Shift, 0)>>max(-m.Shift, 0)
}

// Windows keeps the last few transposed windows, each in a slot of four registers.
type Windows struct {
	held []int // the window in each slot
	used []int // slots, the least recent first
}

// Slot returns where a window is, and whether it must first be loaded there.
func (c *Windows) Slot(window, slots int) (slot int, load bool) {
	slot = slices.Index(c.held, window)
	load = slot < 0
	if load && len(c.held) < slots {
		slot, c.held = len(c.held), append(c.held, window)
	} else if load {
		slot = c.used[0]
		c.held[slot] = window
	}
	c.used = append(slices.DeleteFunc(c.used, func(s int) bool { return s == slot }), slot)
	return slot, load
}
