package simd

import (
	"encoding/binary"
	"math"
)

// MaxHalf is the largest finite IEEE half-precision number.
const MaxHalf = 65504

// FromHalf widens a half-precision number.
func FromHalf(h uint16) float32 {
	sign, rest := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case rest < 0x0400: // subnormal: a count of 2^-24
		return math.Float32frombits(sign | math.Float32bits(float32(rest)*0x1p-24))
	case rest < 0x7c00:
		return math.Float32frombits(sign | (rest<<13 + (127-15)<<23))
	}
	return math.Float32frombits(sign | 0x7f800000 | rest<<13)
}

// ToHalf rounds to the nearest half-precision number, ties to even.
func ToHalf(v float32) uint16 {
	bits := math.Float32bits(v)
	sign, rest := uint16(bits>>16)&0x8000, bits&0x7fffffff
	switch {
	case rest > 0x7f800000:
		return sign | 0x7e00
	case rest >= (127+16)<<23:
		return sign | 0x7c00
	case rest < (127-14)<<23: // next to 0.5, a float32's last bit is worth 2^-24
		return sign | uint16(math.Float32bits(math.Float32frombits(rest)+0.5))
	}
	return sign | uint16((rest-(127-15)<<23+0xfff+rest>>13&1)>>13)
}

// FromHalves widens len(dst) little-endian halves.
func FromHalves(dst []float32, x []byte) {
	x = x[:2*len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		fromHalvesVector(&dst[0], &x[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] = FromHalf(binary.LittleEndian.Uint16(x[2*i:]))
	}
}

// FromBF16 widens len(dst) little-endian bfloat16 numbers.
func FromBF16(dst []float32, x []byte) {
	x = x[:2*len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		fromBF16Vector(&dst[0], &x[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(x[2*i:])) << 16)
	}
}

// ToHalves rounds x to little-endian halves.
func ToHalves(dst []byte, x []float32) {
	dst = dst[:2*len(x)]
	n := vectorPart(len(x))
	if n > 0 {
		toHalvesVector(&dst[0], &x[0], n)
	}
	for i := n; i < len(x); i++ {
		binary.LittleEndian.PutUint16(dst[2*i:], ToHalf(x[i]))
	}
}
