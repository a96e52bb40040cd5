package matmul

import (
	"encoding/binary"
	"math"
	"sync"
	"unsafe"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// This file holds the plain Go reference of each kernel. Tests compare the assembly with it, and it
// runs where there is no assembly.

// referenceTokens are the tile sizes of the reference kernels. A tile's tokens share the unpacking of a block.
var referenceTokens = []int{1, 2, 4, 8, 16}

// eachBlock makes a product from a function that adds one block's share to out.
func (f *format) eachBlock(tokens int, add func(weights, input []byte, out []float32, stride int)) product {
	return func(weights, input *byte, blocks int, out *float32, stride, _ int) {
		allWeights := unsafe.Slice(weights, blocks*f.blockBytes)
		allInput := unsafe.Slice(input, blocks*tokens*f.inputBytes)
		outputs := unsafe.Slice(out, (tokens-1)*stride+panel.Rows)
		for token := 0; token < tokens && f.codec != nil; token++ {
			clear(outputs[token*stride:][:panel.Rows])
		}
		for index := range blocks {
			add(allWeights[index*f.blockBytes:][:f.blockBytes], allInput[index*tokens*f.inputBytes:], outputs, stride)
		}
	}
}

func (f *format) floatProduct(tokens int) product {
	decoded := sync.Pool{New: func() any { return new([panel.Unit * panel.Rows]float32) }}
	return f.eachBlock(tokens, func(weights, input []byte, out []float32, stride int) {
		w := decoded.Get().(*[panel.Unit * panel.Rows]float32)
		defer decoded.Put(w)
		f.decodeFloats(weights, w[:])
		for token := range tokens {
			x := (*[panel.Unit]float32)(view[float32](input[token*f.inputBytes:]))
			for row := 0; row < panel.Rows; row += 4 {
				sums := out[token*stride+row:][:4]
				a, b, c, d := sums[0], sums[1], sums[2], sums[3]
				for column, v := range x {
					four := w[column*panel.Rows+row:][:4]
					a, b, c, d = a+four[0]*v, b+four[1]*v, c+four[2]*v, d+four[3]*v
				}
				sums[0], sums[1], sums[2], sums[3] = a, b, c, d
			}
		}
	})
}

// decodeFloats reads one block of a float panel.
func (f *format) decodeFloats(weights []byte, dst []float32) {
	if f.typ != gguf.I8 {
		_ = quantblock.Decode(f.typ, weights, dst) // the sizes match by construction
		return
	}
	for i := range dst {
		column := weights[i/panel.Rows*panel.ScaledColumnBytes:]
		scale := math.Float32frombits(binary.LittleEndian.Uint32(column[panel.Rows:]))
		dst[i] = float32(int8(column[i%panel.Rows])) * scale
	}
}

func (f *format) integerProduct(tokens int) product {
	l := &f.layout
	return f.eachBlock(tokens, func(weights, input []byte, out []float32, stride int) {
		var scaled, mins [quantblock.MaxSize]int32
		for row := range panel.Rows {
			d, dMin := f.unpackRow(weights, row, scaled[:l.Size], mins[:l.Size])
			for token := range tokens {
				x := input[token*l.InputBytes:]
				var sum, minSum int32
				for i, code := range x[:len(scaled[:l.Size])] {
					sum += scaled[i] * int32(int8(code))
					minSum += mins[i] * int32(int8(code))
				}
				scale := math.Float32frombits(binary.LittleEndian.Uint32(x[l.InputScaleAt:]))
				out[token*stride+row] += scale * (d*float32(sum) - dMin*float32(minSum))
			}
		}
	})
}

// unpackRow gives one row's block as d × scaled - dMin × mins.
func (f *format) unpackRow(weights []byte, row int, scaled, mins []int32) (d, dMin float32) {
	l := &f.layout
	for g := range l.Groups() {
		scale, minimum := int32(1), int32(1)
		if l.Size > l.Group {
			scale, minimum = int32(int8(weights[l.ScaleAt(g, row)])), int32(weights[l.MinAt(g, row)])
		}
		if l.Nibbles {
			scale, minimum = minimum&15, minimum>>4
		}
		for column := g * l.Group; column < (g+1)*l.Group; column += 4 {
			unit := weights[l.CodesAt+column/panel.Unit*l.UnitBytes+4*row:]
			var four uint32
			for _, field := range f.fields[column%panel.Unit/4] {
				four |= binary.LittleEndian.Uint32(unit[field.Offset:]) >> field.Shift << field.Place & field.Mask
			}
			for i := range 4 {
				scaled[column+i], mins[column+i] = scale*int32(l.Value(uint8(four>>(8*i)))), minimum
			}
		}
	}
	if l.HasMin {
		dMin = simd.FromHalf(binary.LittleEndian.Uint16(weights[l.DMinAt+2*row:]))
	}
	return l.Step(binary.LittleEndian.Uint16(weights[2*row:])), dMin
}

// quantize leaves out the sums, which the reference's product does not read.
func (f *format) quantize(dst *byte, x *float32, blocks, stride int) {
	l := &f.layout
	input, values := unsafe.Slice(dst, (blocks-1)*stride+l.InputBytes), unsafe.Slice(x, blocks*l.Size)
	for index := range blocks {
		codes, part := input[index*stride:], values[index*l.Size:][:l.Size]
		largest := max(simd.Magnitude(part), panel.LeastInput)
		inverse := 127 / largest
		for i, v := range part {
			codes[i] = byte(int32(simd.Nearest(v*inverse, -127, 127)))
		}
		binary.LittleEndian.PutUint32(codes[l.InputScaleAt:], math.Float32bits(largest/127))
	}
}
