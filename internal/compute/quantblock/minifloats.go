package quantblock

import (
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
)

// miniFloats has the decoders of the types that are made of 8-bit floats. Their values lie on no Grid,
// but each is a bfloat16, so they are multiplied as BF16. They cannot be encoded.
var miniFloats = map[gguf.Type]func(dst []float32, src []byte){
	gguf.F8_E4M3: decodeE4M3,
	gguf.NVFP4:   decodeNVFP4,
}

// e4m3NaN is the only magnitude of E4M3 that is no number.
const e4m3NaN = 0x7f

// e4m3 has the value of each byte: a sign, four bits of exponent with a bias of 7, and three of fraction.
var e4m3 = func() (values [256]float32) {
	for code := range e4m3NaN {
		exponent, digits := code>>3, code&7
		if exponent > 0 {
			digits += 8
		}
		values[code] = float32(math.Ldexp(float64(digits), max(exponent, 1)-10))
		values[code|0x80] = -values[code]
	}
	values[e4m3NaN], values[e4m3NaN|0x80] = float32(math.NaN()), float32(math.NaN())
	return values
}()

func decodeE4M3(dst []float32, src []byte) {
	for i := range dst {
		dst[i] = e4m3[src[i]]
	}
}

// nvfp4Steps has the step for each scale byte. As in llama.cpp, the sign is dropped, 0x7f stands for zero,
// and 0xff for 480.
var nvfp4Steps = func() (steps [256]float32) {
	for code := range steps {
		steps[code] = e4m3[code&0x7f] / 2
	}
	steps[e4m3NaN], steps[e4m3NaN|0x80] = 0, 480/2
	return steps
}()

// decodeNVFP4 reads blocks of four groups of 16. Their scales come first, and then their codes.
func decodeNVFP4(dst []float32, src []byte) {
	const groups, half = 4, 8
	for block := range slices.Chunk(src, gguf.NVFP4.BlockBytes()) {
		for g, scale := range block[:groups] {
			step := nvfp4Steps[scale]
			for i, both := range block[groups+g*half:][:half] {
				dst[i], dst[half+i] = step*float32(fp4Levels[both&15]), step*float32(fp4Levels[both>>4])
			}
			dst = dst[2*half:]
		}
	}
}

// RunsAsBF16 reports whether a type is multiplied in the form that WidenToBF16 gives it.
func RunsAsBF16(t gguf.Type) bool { return miniFloats[t] != nil }

// WidenToBF16 writes the values of whole blocks exactly, two bytes for each. RunsAsBF16 must hold for t.
func WidenToBF16(t gguf.Type, src, dst []byte) {
	var values [MaxSize]float32
	for piece := range slices.Chunk(src, t.RowBytes(len(values))) {
		decoded := values[:len(piece)/t.BlockBytes()*t.BlockSize()]
		miniFloats[t](decoded, piece)
		encodeBF16(dst, decoded)
		dst = dst[2*len(decoded):]
	}
}
