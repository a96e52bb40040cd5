// Package block describes the tensor formats of GGUF, and decodes and encodes
// them. It imports gguf and simd.
//
// A quantized format is one file that fills in a Format, and one row in formats.
// The decoder, the encoder and the matrix kernels all follow from that.
package block

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

var formats = []*Format{q8_0, q4_0, q4_1, q5_0, q5_1, q2K, q3K, q4K, q5K, q6K}

// Formats returns the quantized formats.
func Formats() []*Format { return formats }

// Lookup returns a quantized type's format, or nil.
func Lookup(t gguf.Type) *Format {
	for _, f := range formats {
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
//	D × Scales[g] × (code - Zero) - DMin × Mins[g]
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
	HasMin      bool
	// The range of Scales, where a block has several groups. Mins share it.
	ScaleLow, ScaleHigh int
}

// Groups returns the number of groups in a block.
func (g Grid) Groups() int { return g.Size / g.Group }

// Format is a Grid and where its parts lie in a block's bytes.
type Format struct {
	Type gguf.Type
	Grid

	d, dMin int     // byte offsets
	codes   []plane // lowest bits first
	signed  bool    // codes are stored in two's complement
	// The 32-wide formats have no group scales, and store -DMin.
	readScales  func(src []byte, b *Block)
	writeScales func(b *Block, dst []byte)
	// encode replaces the search of Encoder, for a format too fine to gain from it.
	encode func(x []float32, b *Block)
}

const halfSign = 0x8000

// Unpack reads the block at the start of src.
func (f *Format) Unpack(src []byte, b *Block) {
	b.D = binary.LittleEndian.Uint16(src[f.d:])
	b.DMin = 0
	if f.HasMin {
		b.DMin = binary.LittleEndian.Uint16(src[f.dMin:]) ^ f.minSign()
	}
	if f.readScales != nil {
		f.readScales(src, b)
	} else {
		b.Scales[0], b.Mins[0] = 1, 1
	}
	codes := b.Codes[:f.Size]
	readPlanes(f.codes, src, codes)
	if f.signed {
		flipSigns(codes)
	}
}

// Pack writes a block to the start of dst.
func (f *Format) Pack(b *Block, dst []byte) {
	dst = dst[:f.Type.BlockBytes()]
	clear(dst)
	binary.LittleEndian.PutUint16(dst[f.d:], b.D)
	if f.HasMin {
		binary.LittleEndian.PutUint16(dst[f.dMin:], b.DMin^f.minSign())
	}
	if f.writeScales != nil {
		f.writeScales(b, dst)
	}
	writePlanes(f.codes, b.Codes[:f.Size], dst)
	if f.signed {
		flipSigns(dst[f.codes[0].offset:][:f.Size])
	}
}

func (f *Format) minSign() uint16 {
	if f.readScales == nil {
		return halfSign
	}
	return 0
}
