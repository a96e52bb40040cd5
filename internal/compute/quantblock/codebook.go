package quantblock

import (
	"encoding/base64"
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/zenlm/zq/internal/compute/simd"
)

// codebook is the vectors that the columns of an IQ1, IQ2 or IQ3 block are chosen
// from. An entry gives each column a digit. A column's code is its digit, plus
// base if the column is flipped, so the second half of Grid.Levels holds the
// flipped levels: the negatives, or in IQ1 the same ones shifted down.
type codebook struct {
	columns, base int
	entries       []uint64 // a digit in each byte
	indexes       []uint16 // by an entry's number
	search        *simd.Codebook
}

// flips says which columns a format can flip.
type flips int

const (
	anySigns   flips = iota
	evenSigns        // an even number in each cell
	cellShift        // all of a cell or none
	groupShift       // all of a group or none
)

// newCodebook reads a set as entries.go keeps it.
func newCodebook(columns, base int, set string) *codebook {
	present, err := base64.StdEncoding.DecodeString(set)
	if err != nil {
		panic(err) // the sets are constants
	}
	c := &codebook{columns: columns, base: base, indexes: make([]uint16, 8*len(present))}
	var numbers []int
	for number := range c.indexes {
		if present[number/8]>>(number%8)&1 == 0 {
			continue
		}
		var entry uint64
		for column, rest := 0, number; rest > 0; column, rest = column+1, rest/base {
			entry |= uint64(rest%base) << (8 * column)
		}
		c.indexes[number] = uint16(len(numbers))
		c.entries, numbers = append(c.entries, entry), append(numbers, number)
	}
	c.search = simd.NewCodebook(columns, numbers)
	return c
}

// cell is simd.Cell columns as a file holds them.
type cell struct {
	first, second int   // entries; second only where an entry has four columns
	flipped       uint8 // a bit for each column
}

// expand sets the codes of a block's cell number i.
func (c *codebook) expand(b *Block, i int, stored cell) {
	digits := c.entries[stored.first]
	if c.columns < simd.Cell {
		digits |= c.entries[stored.second] << 32
	}
	// Byte k keeps bit k of flipped, and a carry then takes it to the byte's top.
	flipped := (uint64(stored.flipped)*eachByte&0x8040201008040201 + 0x7f*eachByte) >> 7 & eachByte
	binary.LittleEndian.PutUint64(b.Codes[simd.Cell*i:], digits+flipped*uint64(c.base))
}

// find is the inverse of expand.
func (c *codebook) find(b *Block, i int) (stored cell) {
	var numbers [2]int
	for column := simd.Cell - 1; column >= 0; column-- {
		code := int(b.Codes[simd.Cell*i+column])
		flipped := (c.base - 1 - code) >> 8 & 1
		stored.flipped = stored.flipped<<1 | uint8(flipped)
		number := &numbers[(c.columns-1-column)>>8&1]
		*number = *number*c.base + code - flipped*c.base
	}
	stored.first, stored.second = int(c.indexes[numbers[0]]), int(c.indexes[numbers[1]])
	return stored
}

// meanSquare returns that of the entries' levels.
func (c *codebook) meanSquare(levels []int8) float32 {
	sum := 0
	for _, entry := range c.entries {
		for column := range c.columns {
			level := int(levels[uint8(entry>>(8*column))])
			sum += level * level
		}
	}
	return float32(sum) / float32(len(c.entries)*c.columns)
}

// withParity restores the eighth sign, which formats with evenSigns leave out.
func withParity(stored uint32) uint8 {
	seven := uint8(stored & 127)
	return seven | uint8(bits.OnesCount8(seven))<<7
}

// allOrNone spreads the lowest bit over a cell's columns.
func allOrNone(bit uint16) uint8 { return uint8(bit&1) * math.MaxUint8 }

// Every codebook format's scales are odd, and it stores their upper bits.
func oddScale(stored uint8) int8   { return int8(2*stored + 1) }
func storedScale(scale int8) uint8 { return uint8(scale) / 2 }

// readOddScales reads four bits for each group.
func readOddScales(src []byte, scales []int8) {
	for g := range scales {
		scales[g] = oddScale(src[g/2] >> (g % 2 * 4) & 15)
	}
}

func writeOddScales(scales []int8, dst []byte) {
	for g, scale := range scales {
		dst[g/2] |= storedScale(scale) << (g % 2 * 4)
	}
}

var (
	iq1Book   = newCodebook(8, 3, iq1Entries)
	iq1Levels = []int8{-7, 1, 9, -9, -1, 7} // -1, 0 and 1, plus or minus an eighth
	iq2Levels = []int8{8, 25, 43, -8, -25, -43}
)
