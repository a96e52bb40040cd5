package quantized

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// The values of the small float types, by code.
var (
	e2m1 = miniFloats(2, 1, func(int) bool { return false })
	e4m3 = miniFloats(4, 3, func(code int) bool { return code == 0x7f })
	e5m2 = miniFloats(5, 2, func(code int) bool { return code >= 0x7c })
	e8m0 = table(func(code int) float64 { return math.Ldexp(1, code-127) })
)

var byteFloats = map[string][]float32{"F8_E4M3": e4m3, "F8_E5M2": e5m2, "F8_E8M0": e8m0}

func table(value func(code int) float64) []float32 {
	values := make([]float32, 256)
	for code := range values {
		values[code] = float32(value(code))
	}
	return values
}

func miniFloats(exponentBits, fractionBits int, notFinite func(magnitude int) bool) []float32 {
	sign, one := 1<<(exponentBits+fractionBits), 1<<fractionBits
	return table(func(code int) float64 {
		exponent, digits := code%sign/one, code%one
		if exponent > 0 {
			digits += one
		}
		value := math.Ldexp(float64(digits), max(exponent, 1)-(1<<(exponentBits-1)-1)-fractionBits)
		switch {
		case notFinite(code % sign):
			return math.NaN()
		case code&sign != 0:
			return -value
		}
		return value
	})
}

// unpackBits reads values that follow each other, lowest bit first, from the given one on.
func unpackBits(dst []uint8, stream []byte, first, bits int) {
	for ; bits == 4 && first%2 == 0 && len(dst) >= 8; first, dst = first+8, dst[8:] { // the usual width
		word := uint64(binary.LittleEndian.Uint32(stream[first/2:]))
		word = (word | word<<16) & 0x0000ffff0000ffff
		word = (word | word<<8) & 0x00ff00ff00ff00ff
		binary.LittleEndian.PutUint64(dst, (word|word<<4)&0x0f0f0f0f0f0f0f0f)
	}
	for i := range dst {
		at := (first + i) * bits
		word := uint(stream[at/8])
		if at%8+bits > 8 {
			word |= uint(stream[at/8+1]) << 8
		}
		dst[i] = uint8(word >> (at % 8) & (1<<bits - 1))
	}
}

// wordsOf returns a column of a matrix of 32-bit words, which has some columns, in dst.
func wordsOf(dst, matrix []byte, column, columns int) []byte {
	dst = dst[:0]
	for at := 4 * column; at < len(matrix); at += 4 * columns {
		dst = binary.LittleEndian.AppendUint32(dst, binary.LittleEndian.Uint32(matrix[at:]))
	}
	return dst
}

// is reports whether a tensor exists, has one of some types, and is not empty. With
// dimensions above 0, it must have that many.
func is(t *checkpoint.Tensor, dimensions int, types ...string) bool {
	return t != nil && (dimensions == 0 || len(t.Shape) == dimensions) && slices.Contains(types, t.DType) &&
		!slices.Contains(t.Shape, 0) && t.Whole()
}

// isVector reports whether a tensor is a vector of a given length, and of one of some types.
func isVector(t *checkpoint.Tensor, length int, types ...string) bool {
	return is(t, 1, types...) && t.Shape[0] == length
}

// count returns how many values a tensor has.
func count(t *checkpoint.Tensor) int {
	height, columns := t.Size()
	return height * columns
}

// blocks returns how many blocks of a size it takes to hold a positive number of values.
func blocks(values, size int) int { return (values-1)/size + 1 }

func isNotZero(b byte) bool { return b != 0 }

var floatNames = []string{"F32", "F16", "BF16"}

// bytesOf returns all of a tensor, in the usual order. It may be read only under a guard.
func bytesOf(t *checkpoint.Tensor) ([]byte, error) {
	if t.Data == nil {
		return nil, checkpoint.ErrRemote
	}
	if t.Strides == nil {
		return t.Data, nil
	}
	height, _ := t.Size()
	return t.Rows(0, height, nil)
}

// valuesOf returns all of a tensor of floats.
func valuesOf(t *checkpoint.Tensor) ([]float32, error) {
	if t.Data == nil {
		return nil, checkpoint.ErrRemote
	}
	m, err := t.Matrix()
	if err != nil {
		return nil, err
	}
	return m.All()
}

// scalesOf returns a reader of a tensor's values by index. U8 stands for the codes of bytes.
func scalesOf(t *checkpoint.Tensor, bytes []float32) (func(index int) float32, error) {
	data, err := bytesOf(t)
	switch order := binary.LittleEndian; t.DType {
	case "F32":
		return func(i int) float32 { return math.Float32frombits(order.Uint32(data[4*i:])) }, err
	case "BF16":
		return func(i int) float32 { return math.Float32frombits(uint32(order.Uint16(data[2*i:])) << 16) }, err
	case "F16":
		return func(i int) float32 { return simd.FromHalf(order.Uint16(data[2*i:])) }, err
	case "U8":
	default:
		bytes = byteFloats[t.DType]
	}
	return func(i int) float32 { return bytes[data[i]] }, err
}
