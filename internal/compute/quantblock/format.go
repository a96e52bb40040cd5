// Package quantblock describes the tensor formats of GGUF, and decodes and encodes them.
//
// A quantized format is one file that fills in a Format, and one row in formats.
// The decoder, the encoder and the matrix kernels all follow from that.
package quantblock

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

var (
	formats = []*Format{
		q8_0, q4_0, q4_1, q5_0, q5_1, q2K, q3K, q4K, q5K, q6K,
		iq4NL, iq4XS, iq3XXS, iq3S, iq2XXS, iq2XS, iq2S, iq1S, iq1M, mxfp4,
	}
	readOnly = []*Format{tq1_0, tq2_0, q1_0, q2_0}
	readable = tabulate(slices.Concat(formats, readOnly, deltas))
)

func tabulate(all []*Format) []*Format {
	for _, f := range all {
		for code := range cmp.Or(len(f.Levels), 1<<f.Bits) {
			f.values[code] = float32(f.Value(uint8(code)))
		}
	}
	return all
}

// Readable returns the formats that can be encoded, those that can only be decoded and multiplied,
// and those of deltas.
func Readable() []*Format { return readable }

// Lookup returns a quantized type's format, or nil.
func Lookup(t gguf.Type) *Format {
	for _, f := range readable {
		if f.Type == t {
			return f
		}
	}
	return nil
}

// The most columns and groups in a block of any format.
const (
	MaxSize   = 256
	MaxGroups = 16
)

// Block is one block, unpacked. A column of group g stands for
//
//	D × Unit() × Scales[g] × Value(code) - DMin × Mins[g]
//
// A format with one group has Scales[0] = Mins[0] = 1.
type Block struct {
	D, DMin uint16 // half precision
	Scales  [MaxGroups]int8
	Mins    [MaxGroups]uint8
	Codes   [MaxSize]uint8
}

// Grid is the set of values that a format's Block can hold.
type Grid struct {
	Size, Group int // columns in a block, and in a group that shares a scale
	Bits, Zero  int // a code's width, and the code that stands for 0
	// Levels, if not nil, is what each code stands for, in place of code - Zero.
	Levels    []int8
	Shift     int  // D counts for 2^-Shift of its value
	BF16Scale bool // D is a bfloat16, and a power of two
	HasMin    bool
	// The range of Scales, where a block has several groups. Mins share it.
	ScaleLow, ScaleHigh int
}

// Groups returns the number of groups in a block.
func (g *Grid) Groups() int { return g.Size / g.Group }

// Value returns the integer that a code stands for.
func (g *Grid) Value(code uint8) int {
	if g.Levels != nil {
		return int(g.Levels[code])
	}
	return int(code) - g.Zero
}

// Range returns the least and greatest Value.
func (g *Grid) Range() (low, high int) {
	if g.Levels != nil {
		return int(slices.Min(g.Levels)), int(slices.Max(g.Levels))
	}
	return -g.Zero, 1<<g.Bits - 1 - g.Zero
}

// Unit returns 2^-Shift.
func (g *Grid) Unit() float32 { return 1 / float32(int(1)<<g.Shift) }

// Step returns D × Unit().
func (g *Grid) Step(d uint16) float32 {
	if g.BF16Scale {
		return math.Float32frombits(uint32(d) << 16)
	}
	return simd.FromHalf(d) * g.Unit()
}

// Format is a Grid and where its parts lie in a block's bytes.
type Format struct {
	Type gguf.Type
	Grid

	d, dMin int     // byte offsets
	codes   []plane // lowest bits first
	signed  bool    // codes are stored in two's complement
	// These handle whatever the fields above do not place. The 32-wide formats that
	// need neither have no group scales, and store -DMin.
	read  func(src []byte, b *Block)
	write func(b *Block, dst []byte)
	// encode replaces the search of Encoder, for a format too fine to gain from it.
	encode func(x []float32, b *Block)

	ladder *simd.Ladder // Levels, where each column is rounded to them alone
	book   *codebook    // or where columns are rounded together
	// rungCodes has the code of each of the ladder's rungs, where Levels do not rise.
	rungCodes []uint8
	flips     flips
	effort    effort

	values [256]float32 // Value, by code
}

const (
	halfSign  = 0x8000
	elsewhere = -1 // the offset of a D that read and write handle
)

// Unpack reads the block at the start of src.
func (f *Format) Unpack(src []byte, b *Block) { f.unpackPart(src, 0, b) }

// UnpackAt reads the Block of a row that starts at column index × Size. In most formats that is one
// stored block, and in Q1_0 and Q2_0 a part of one.
func (f *Format) UnpackAt(row []byte, index int, b *Block) {
	parts := f.Type.BlockSize() / f.Size
	f.unpackPart(row[index/parts*f.Type.BlockBytes():], index%parts, b)
}

func (f *Format) unpackPart(src []byte, part int, b *Block) {
	if f.d != elsewhere {
		b.D = binary.LittleEndian.Uint16(src[f.d:])
	}
	b.DMin = 0
	if f.HasMin {
		b.DMin = binary.LittleEndian.Uint16(src[f.dMin:]) ^ f.minSign()
	}
	if f.read != nil {
		f.read(src, b)
	} else {
		b.Scales[0], b.Mins[0] = 1, 1
	}
	codes := b.Codes[:f.Size]
	if f.codes != nil {
		readPlanes(f.codes, src[part*f.Size*f.Bits/8:], codes)
	}
	if f.signed {
		flipSigns(codes)
	}
}

// Pack writes a block to the start of dst. The format must be one of Formats, and
// if it has a codebook, the codes must be its entries.
func (f *Format) Pack(b *Block, dst []byte) {
	dst = dst[:f.Type.BlockBytes()]
	clear(dst)
	if f.d != elsewhere {
		binary.LittleEndian.PutUint16(dst[f.d:], b.D)
	}
	if f.HasMin {
		binary.LittleEndian.PutUint16(dst[f.dMin:], b.DMin^f.minSign())
	}
	if f.write != nil {
		f.write(b, dst)
	}
	writePlanes(f.codes, b.Codes[:f.Size], dst)
	if f.signed {
		flipSigns(dst[f.codes[0].offset:][:f.Size])
	}
}

func (f *Format) minSign() uint16 {
	if f.read == nil {
		return halfSign
	}
	return 0
}
