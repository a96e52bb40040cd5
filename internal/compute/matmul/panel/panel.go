// Package panel defines the memory layouts that the matrix kernels read. The packer, the Go references and
// the assembly generator all take them from here.
//
// A panel is 32 rows of a matrix, interleaved so that each 32-bit lane of a
// vector belongs to one row. An input is broadcast across the lanes, so a product
// needs no horizontal sums, and each output is the same chain of operations
// whether one token is multiplied or many.
package panel

import (
	"encoding/binary"
	"math"

	"github.com/zenlm/zq/internal/compute/quantblock"
)

const (
	// Rows is the height of a panel.
	Rows = 32
	// Unit is the number of columns whose codes are packed together. It is also the
	// block size of a float panel, whose values lie as [column][row].
	Unit = 32
	// Steps is the number of four-column steps in a unit.
	Steps = Unit / 4
	// VectorBytes is the size of four codes, one step, for each row.
	VectorBytes = 4 * Rows
	// Ahead is how many bytes in advance to ask for weights that stream from memory.
	Ahead = 2048
	// Strip is the number of rows that the kernels for stored blocks take together.
	Strip = 8
	// LeastInput is the smallest magnitude that an input block is scaled to.
	LeastInput = 1e-30
	// ScaledColumnBytes is the size of a column of type I8, which holds attention's
	// values: an int8 for each row, and their float32 scale.
	ScaledColumnBytes = Rows + 4
)

// Layout places one block of a quantized panel, and one block of its input.
//
// A block holds D as [row]half, then where the format has them DMin as
// [row]half, Scales as [group][row]int8, and Mins as [group/2][row][2]uint8, then
// the units. A unit is, for each plane, as many vectors as the plane has bits.
//
// An input block is Size int8 codes, their float32 scale, and the sums of each
// group's codes in the form that the product wants: see Sums.
type Layout struct {
	quantblock.Grid
	Planes []int // the widths that a code is split into, lowest bits first
	// Nibbles says that Scales is left out, and each byte of Mins is scale | min<<4.
	Nibbles bool
	// The kernels multiply unsigned bytes, Value(code) + Bias, of at most Largest.
	// Table gives them by code, and is nil where the panel holds them as they are.
	Bias, Largest int
	Table         []byte

	DMinAt, ScalesAt, MinsAt, CodesAt int // byte offsets in a block
	UnitBytes, Bytes                  int

	Sums                             Sums
	InputScaleAt, SumsAt, InputBytes int
}

// Sums is a way to store the sums of an input block's groups.
type Sums int

// The forms of sums.
const (
	Offsets   Sums = iota // int32 -Bias × sum, where each group's product starts; with AVX2 often two int16
	ScaledSum             // one float32 scale × sum, for DMin
	Int16Sums             // int16 sums, for Mins
)

// Of returns the layout for a grid.
func Of(grid quantblock.Grid) Layout {
	l := Layout{Grid: grid, InputScaleAt: grid.Size, SumsAt: grid.Size + 4}
	l.InputBytes = l.SumsAt + 4*grid.Groups()
	low, high := grid.Range()
	l.Bias = -low
	if high-low > math.MaxInt8 { // flipping the top bit then gives the signed level
		l.Bias = 128
	}
	l.Largest = high + l.Bias
	for _, level := range grid.Levels {
		l.Table = append(l.Table, byte(int(level)+l.Bias))
	}
	for bits := 8; bits > 0; bits /= 2 {
		if grid.Bits&bits != 0 {
			l.Planes = append(l.Planes, bits)
		}
	}
	at := 2 * Rows
	if grid.HasMin {
		l.DMinAt, l.Sums = at, ScaledSum
		at += 2 * Rows
	}
	if groups := grid.Groups(); groups > 1 {
		l.Nibbles = grid.HasMin && grid.ScaleHigh < 16
		l.ScalesAt = at
		if !l.Nibbles {
			at += groups * Rows
		}
		if grid.HasMin {
			l.MinsAt, l.Sums, l.InputBytes = at, Int16Sums, l.SumsAt+2*groups
			at += groups * Rows
		}
	}
	l.CodesAt = at
	return l.sized(grid.Bits)
}

// Wide returns the layout with the kernels' whole byte for each code. The numbers are the
// same, so a product over it gives the same bits.
func (l Layout) Wide() Layout {
	l.Planes, l.Table = []int{8}, nil
	return l.sized(8)
}

func (l Layout) sized(bits int) Layout {
	l.UnitBytes = bits * VectorBytes
	l.Bytes = l.CodesAt + l.Size/Unit*l.UnitBytes
	return l
}

// ScaleAt returns the offset of one group's scale in a block.
func (l *Layout) ScaleAt(group, row int) int { return l.ScalesAt + group*Rows + row }

// MinAt returns the offset of one group's minimum in a block.
func (l *Layout) MinAt(group, row int) int { return l.MinsAt + group&^1*Rows + 2*row + group&1 }

// Field is the part of a step's codes that lies in one plane: in each byte of the
// vector at Offset in the unit, Bits bits from Shift up. They belong at Place.
type Field struct {
	Offset, Shift, Bits, Place int
	Mask                       uint32 // those bits, at their place, in each byte of a lane
}

// Fields returns the fields of each step of a unit.
func (l Layout) Fields() (steps [Steps][]Field) {
	for step := range steps {
		place := 0
		for _, bits := range l.Planes {
			vector, mask := place+step*bits/8, uint32(1<<bits-1)<<place*0x01010101
			steps[step] = append(steps[step], Field{vector * VectorBytes, step * bits % 8, bits, place, mask})
			place += bits
		}
	}
	return steps
}

// Put writes one row of a block, whose codes must still be zero there. steps is what Fields returns.
func (l *Layout) Put(dst []byte, row int, b *quantblock.Block, steps *[Steps][]Field) {
	binary.LittleEndian.PutUint16(dst[2*row:], b.D)
	if l.HasMin {
		binary.LittleEndian.PutUint16(dst[l.DMinAt+2*row:], b.DMin)
	}
	if l.Size > l.Group {
		for g := range l.Groups() {
			if l.Nibbles {
				dst[l.MinAt(g, row)] = uint8(b.Scales[g]) | b.Mins[g]<<4
				continue
			}
			dst[l.ScaleAt(g, row)] = uint8(b.Scales[g])
			if l.HasMin {
				dst[l.MinAt(g, row)] = b.Mins[g]
			}
		}
	}
	for unit := range l.Size / Unit {
		codes, vectors := (*[Unit]byte)(b.Codes[unit*Unit:]), dst[l.CodesAt+unit*l.UnitBytes+4*row:]
		for step, fields := range steps {
			four := binary.LittleEndian.Uint32(codes[4*step:])
			for _, field := range fields {
				lane := vectors[field.Offset:][:4]
				bits := four & field.Mask >> (field.Place & 7) << (field.Shift & 7)
				binary.LittleEndian.PutUint32(lane, binary.LittleEndian.Uint32(lane)|bits)
			}
		}
	}
}
