package quantized

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

var errShapes = errors.New("are incomplete, or have types or shapes that do not fit together")

// packed is a quantized weight of any scheme. A value is scale × (code - zero) + bias, or
// with levels scale × levels[code]. A row's columns fall into groups that share all but the code.
type packed struct {
	shape             []int
	bits              int
	levels            []float32
	groups, groupSize int
	// order, if not nil, has each column's group as an int32.
	order *checkpoint.Tensor
	// symmetric promises that every zero is half of the codes' range, and that there is no bias.
	symmetric, biased bool
	// scaleType is that of the stored scales. microscaled says that they are powers of two, for 32 E2M1 codes.
	scaleType   string
	microscaled bool
	// open reads what it must, and returns a way to fill a row, which may be called concurrently.
	open func() (func(index int, r *row), error)
}

// row has a code for each column, and the rest for each group.
type row struct {
	codes, zeros   []uint8
	scales, biases []float32
	words          []byte // scratch
}

func (p *packed) size() (count, columns int) { return (&checkpoint.Tensor{Shape: p.shape}).Size() }

func (p *packed) check() error {
	_, columns := p.size()
	switch {
	case p.bits < 1 || p.bits > 8:
		return fmt.Errorf("have %d bits a weight, where zq reads 1 to 8", p.bits)
	case columns < 1 || p.groupSize < 1 || (columns+p.groupSize-1)/p.groupSize != p.groups:
		return fmt.Errorf("have %d scales in a row of %d, which does not fit groups of %d",
			p.groups, columns, p.groupSize)
	case p.order != nil && (!is(p.order, 1, "I32") || p.order.Shape[0] != columns):
		return errShapes
	}
	return nil
}

// columnGroups returns each column's group, or nil if they are in order.
func (p *packed) columnGroups() ([]int, error) {
	if p.order == nil {
		return nil, nil
	}
	data, err := bytesOf(p.order)
	groups, ordered := make([]int, len(data)/4), true
	for column := range groups {
		group := binary.LittleEndian.Uint32(data[4*column:])
		if group >= uint32(p.groups) {
			return nil, fmt.Errorf("%s: %q names group %d of %d: download it again",
				p.order.Path, p.order.Name, int32(group), p.groups)
		}
		groups[column], ordered = int(group), ordered && int(group) == column/p.groupSize
	}
	if ordered {
		return nil, err
	}
	return groups, err
}

// matrix returns the weight. Of a remote one only the type and the shape can be had.
func (p *packed) matrix() (lazytensor.Matrix, error) {
	fill, err := p.open()
	var groups []int
	if err == nil {
		groups, err = p.columnGroups()
	}
	if err != nil && !errors.Is(err, checkpoint.ErrRemote) {
		return lazytensor.Matrix{}, err
	}
	count, columns := p.size()
	each := func(first, count int, visit func(i int, r *row) error) error {
		r := &row{
			codes: make([]uint8, columns), zeros: make([]uint8, p.groups),
			scales: make([]float32, p.groups), biases: make([]float32, p.groups),
		}
		failure := err
		for i := 0; i < count && failure == nil; i++ {
			fill(first+i, r)
			failure = visit(i, r)
		}
		return failure
	}
	floats := func(first, count int, dst []float32, _ *[]byte) error {
		return each(first, count, func(i int, r *row) error {
			p.values(dst[i*columns:][:columns], r, groups)
			return nil
		})
	}
	typ := p.exactType()
	if groups != nil || typ == gguf.F32 {
		typ = gguf.BF16
		if p.levels == nil && p.scaleType != "BF16" {
			typ = gguf.F16
		}
		return lazytensor.New(typ, count, columns, nil, floats), nil
	}
	size := typ.RowBytes(columns)
	return lazytensor.New(typ, count, columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		out := lazytensor.Grow(scratch, count*size)
		return out, each(first, count, func(i int, r *row) error { return p.move(typ, out[i*size:][:size], r) })
	}, floats), nil
}

func (p *packed) values(dst []float32, r *row, groups []int) {
	for first, end := 0, 0; first < len(dst); first = end {
		group := first / p.groupSize
		end = min(len(dst), first+p.groupSize)
		if groups != nil {
			group, end = groups[first], first+1
		}
		scale, zero, bias := r.scales[group], int(r.zeros[group]), r.biases[group]
		codes, out, levels := r.codes[first:end], dst[first:end], p.levels
		if levels != nil {
			for i, code := range codes {
				out[i] = scale * levels[code]
			}
			continue
		}
		for i, code := range codes {
			out[i] = float32(scale*float32(int(code)-zero)) + bias
		}
	}
}

// exactType returns the smallest block type that holds the codes as they are, or F32 if none does.
func (p *packed) exactType() gguf.Type {
	_, columns := p.size()
	signedBits := p.bits // of code - zero
	if !p.symmetric {
		signedBits++
	}
	switch {
	case columns%32 != 0 || p.groupSize%32 != 0:
	case p.microscaled:
		return gguf.MXFP4
	case p.levels != nil:
	case !p.biased && signedBits <= 4:
		return gguf.Q4_0
	case p.bits <= 4:
		return gguf.Q4_1
	case !p.biased && signedBits <= 5:
		return gguf.Q5_0
	case p.bits == 5:
		return gguf.Q5_1
	case !p.biased && signedBits <= 8:
		return gguf.Q8_0
	}
	return gguf.F32
}

// move writes a row as blocks. Only the scales, and any minimums, are rounded: to F16.
func (p *packed) move(typ gguf.Type, dst []byte, r *row) error {
	f := quantblock.Lookup(typ)
	var b quantblock.Block
	for index := range len(r.codes) / f.Size {
		codes, group, out := r.codes[index*f.Size:][:f.Size], index*f.Size/p.groupSize, dst[index*typ.BlockBytes():]
		scale, zero := r.scales[group], r.zeros[group]
		minimum := r.biases[group] - float32(scale*float32(zero))
		if typ == gguf.MXFP4 {
			out[0] = byte(math.Float32bits(scale) >> 23)
			for i := 0; i < f.Size/2; i += 8 {
				low, high := binary.LittleEndian.Uint64(codes[i:]), binary.LittleEndian.Uint64(codes[i+f.Size/2:])
				binary.LittleEndian.PutUint64(out[1+i:], low|high<<4)
			}
			continue
		}
		b.D, b.DMin = simd.ToHalf(scale), simd.ToHalf(-minimum)
		if b.D&0x7fff >= 0x7c00 || f.HasMin && b.DMin&0x7fff >= 0x7c00 {
			return fmt.Errorf("it has the scale %g, which %s cannot hold: convert with --type f32 or bf16", scale, typ)
		}
		for i, code := range codes {
			b.Codes[i] = code
			if !f.HasMin {
				b.Codes[i] += uint8(f.Zero) - zero
			}
		}
		f.Pack(&b, out)
	}
	return nil
}

// allZerosAre reports whether every zero point, in a stream of them, is the given one.
func allZerosAre(stream []byte, bits, zero int) bool {
	zeros := make([]uint8, len(stream)*8/bits)
	unpackBits(zeros, stream, 0, bits)
	return !slices.ContainsFunc(zeros, func(z uint8) bool { return int(z) != zero })
}
