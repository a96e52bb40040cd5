package quantblock

import (
	"encoding/binary"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// floatFormat is a type that stores each value by itself.
type floatFormat struct {
	decode   func(dst []float32, src []byte)
	encode   func(dst []byte, src []float32)
	overflow float64 // the least magnitude that rounds to infinity
}

var floatFormats = map[gguf.Type]floatFormat{
	gguf.F32:  {decodeSingles, encodeSingles, math.Inf(1)},
	gguf.F16:  {simd.FromHalves, simd.ToHalves, 65520},
	gguf.BF16: {simd.FromBF16, encodeBF16, 0x1.ffp127},
}

// IsFloat reports whether t is F32, F16 or BF16.
func IsFloat(t gguf.Type) bool {
	_, ok := floatFormats[t]
	return ok
}

func decodeSingles(dst []float32, src []byte) { copy(simd.AsBytes(dst), src[:4*len(dst)]) }

func encodeSingles(dst []byte, src []float32) {
	for i, v := range src {
		binary.LittleEndian.PutUint32(dst[4*i:], math.Float32bits(v))
	}
}

func encodeBF16(dst []byte, src []float32) {
	for i, v := range src {
		bits := math.Float32bits(v)
		binary.LittleEndian.PutUint16(dst[2*i:], uint16((bits+0x7fff+bits>>16&1)>>16))
	}
}
