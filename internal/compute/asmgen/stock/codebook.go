package stock

import (
	"slices"

	"github.com/zenlm/zq/internal/compute/quantblock"
)

// Cell is the number of columns that share a byte of signs.
const Cell = 8

// Field is consecutive bits of a stored block.
type Field struct{ At, Bits int }

// Codebook is where an IQ1, IQ2 or IQ3 block has its parts.
type Codebook struct {
	// Columns is the width of an entry.
	Columns int
	// Indexes has the fields of each entry's number, lowest bits first.
	Indexes [][]Field
	// Flips and Scales have a field for each cell. Flips of 7 bits leave out an even parity. One of 1 bit takes
	// FlipStep off all of the cell's levels, and the others negate them. A scale is twice its field, plus 1.
	Flips, Scales []Field
	FlipStep      int
	// Levels has those of each entry, before any flip.
	Levels []int8
}

// IsCodebook reports whether a format has fewer stored bits than codes' bits, and levels to look up.
func IsCodebook(f *quantblock.Format) bool {
	return f.Levels != nil && 8*f.Type.BlockBytes() < f.Bits*f.Type.BlockSize()
}

// CodebookOf needs a format for which IsCodebook holds. There a code is a digit, plus half of the levels if flipped.
func CodebookOf(f *quantblock.Format) Codebook {
	base := uint8(len(f.Levels) / 2)
	unpack := func(set ...int) (b quantblock.Block) {
		f.Unpack(withBits(f, set...), &b)
		return b
	}
	zero := unpack()
	// fields returns the bits that change something.
	fields := func(differs func(b *quantblock.Block) bool) (all []Field) {
		for bit := range 8 * f.Type.BlockBytes() {
			if !differs(new(unpack(bit))) {
				continue
			}
			if last := len(all) - 1; last >= 0 && all[last].At+all[last].Bits == bit {
				all[last].Bits++
			} else {
				all = append(all, Field{bit, 1})
			}
		}
		return all
	}
	changing := func(first, count int, part func(code uint8) uint8) []Field {
		return fields(func(b *quantblock.Block) bool {
			same := func(x, y uint8) bool { return part(x) == part(y) }
			return !slices.EqualFunc(b.Codes[first:][:count], zero.Codes[first:][:count], same)
		})
	}
	digit, flipped := func(code uint8) uint8 { return code % base }, func(code uint8) uint8 { return code / base }

	c := Codebook{Columns: Cell, FlipStep: int(f.Levels[0] - f.Levels[base])}
	if base > 3 { // entries of eight columns would then be too many
		c.Columns = Cell / 2
	}
	for first := 0; first < f.Size; first += c.Columns {
		c.Indexes = append(c.Indexes, changing(first, c.Columns, digit))
	}
	for first := 0; first < f.Size; first += Cell {
		g := first / f.Group
		c.Flips = append(c.Flips, changing(first, Cell, flipped)...)
		c.Scales = append(c.Scales, fields(func(b *quantblock.Block) bool { return b.Scales[g] != zero.Scales[g] })...)
	}
	for _, set := range numbers(c.Indexes[0]) {
		b := unpack(set...)
		for _, code := range b.Codes[:c.Columns] {
			c.Levels = append(c.Levels, f.Levels[code])
		}
	}
	return c
}

// numbers returns the bits that are set in some fields for each number that they can hold, in rising order.
func numbers(fields []Field) [][]int {
	all := [][]int{nil}
	for _, field := range fields {
		for bit := field.At; bit < field.At+field.Bits; bit++ {
			for _, lower := range all {
				all = append(all, append(slices.Clone(lower), bit))
			}
		}
	}
	return all
}
