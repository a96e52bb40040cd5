package quantblock

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Supported returns an error unless Decode takes t.
func Supported(t gguf.Type) error {
	if IsFloat(t) || RunsAsBF16(t) || Lookup(t) != nil {
		return nil
	}
	return fmt.Errorf("this release cannot decode or encode %s: "+
		"start from a model in F32, F16, BF16, Q8_0, Q4_0 to Q5_1, Q2_K to Q6_K, or an IQ type", t)
}

// Encodable returns an error unless Encode takes t.
func Encodable(t gguf.Type) error {
	if RunsAsBF16(t) || slices.Contains(readOnly, Lookup(t)) {
		return fmt.Errorf("this release can decode %s but not encode it: choose a Q or IQ type", t)
	}
	return Supported(t)
}

func checkSizes(t gguf.Type, values, bytes int) error {
	if err := Supported(t); err != nil {
		return err
	}
	if values%t.BlockSize() != 0 {
		return fmt.Errorf("%d values are not whole %s blocks of %d", values, t, t.BlockSize())
	}
	if want := t.RowBytes(values); bytes != want {
		return fmt.Errorf("%d values of %s take %d bytes, not %d", values, t, want, bytes)
	}
	return nil
}

// spareBlocks saves Decode an allocation, since a token's embedding goes through it.
var spareBlocks = sync.Pool{New: func() any { return new(Block) }}

// Decode expands whole blocks.
func Decode(t gguf.Type, src []byte, dst []float32) error {
	if err := checkSizes(t, len(dst), len(src)); err != nil {
		return err
	}
	f := Lookup(t)
	switch {
	case f == nil && RunsAsBF16(t):
		miniFloats[t](dst, src)
		return nil
	case f == nil:
		floatFormats[t].decode(dst, src)
		return nil
	}
	b := spareBlocks.Get().(*Block)
	defer spareBlocks.Put(b)
	for index := 0; len(dst) > 0; index, dst = index+1, dst[f.Size:] {
		f.UnpackAt(src, index, b)
		d, dMin := f.Step(b.D), simd.FromHalf(b.DMin)
		for g := range f.Groups() {
			step, minimum := d*float32(b.Scales[g]), float32(dMin*float32(b.Mins[g]))
			values := dst[g*f.Group:][:f.Group]
			for i, code := range b.Codes[g*f.Group:][:f.Group] {
				values[i] = float32(step*f.values[code]) - minimum
			}
		}
	}
	return nil
}

// Encode rounds whole rows to t, making the error small where importance, the
// mean square of each column's input, is large. A nil importance treats columns
// alike. The bytes depend on nothing but the arguments, and each row's on that
// row alone.
//
// A value that is not finite, or that overflows a float type, is an error. A
// quantized type clips what is beyond its range: see Clips.
func Encode(t gguf.Type, src []float32, columns int, importance []float32, dst []byte) error {
	if err := Encodable(t); err != nil {
		return err
	}
	if err := checkSizes(t, len(src), len(dst)); err != nil {
		return err
	}
	if columns <= 0 || len(src)%columns != 0 || columns%t.BlockSize() != 0 {
		return fmt.Errorf("%d values are not whole rows of %d in %s blocks of %d", len(src), columns, t, t.BlockSize())
	}
	if err := checkImportance(importance, columns); err != nil {
		return err
	}
	largest := float64(simd.Magnitude(src))
	if math.IsNaN(largest) || math.IsInf(largest, 0) {
		return fmt.Errorf("it holds the value %v, so the source is damaged: fetch or export it again", largest)
	}
	f := Lookup(t)
	switch {
	case f == nil:
		if largest >= floatFormats[t].overflow {
			return fmt.Errorf("it holds a value of magnitude %g, which overflows %s: "+
				"use a type with a wider range (BF16 or F32)", largest, t)
		}
		floatFormats[t].encode(dst, src)
	case f.encode != nil:
		var b Block
		for blockBytes := t.BlockBytes(); len(src) > 0; src, dst = src[f.Size:], dst[blockBytes:] {
			f.encode(src[:f.Size], &b)
			f.Pack(&b, dst)
		}
	default:
		f.encodeRows(src, columns, importance, dst)
	}
	return nil
}

func checkImportance(importance []float32, columns int) error {
	if importance != nil && len(importance) != columns {
		return fmt.Errorf("the importance has %d columns and the rows have %d: it was made for another model",
			len(importance), columns)
	}
	for column, v := range importance {
		if !(v >= 0 && v <= math.MaxFloat32) {
			return fmt.Errorf("the importance of column %d is %v: compute it again", column, v)
		}
	}
	return nil
}

// Clips reports whether x has a value too large for any block of type t.
func Clips(t gguf.Type, x []float32) bool {
	f := Lookup(t)
	return f != nil && simd.Magnitude(x) > f.limit()
}
