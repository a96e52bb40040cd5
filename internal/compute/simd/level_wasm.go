//go:build simd128

package simd

import (
	"encoding/binary"
	"math"
	"unsafe"
)

// Levels returns the levels that this processor runs, slowest first. The tag simd128 promises
// that the host supplies the kernels' module, as bindings/browser does.
func Levels() []Level { return []Level{Go, SIMD128} }

const hasBF16 = false

// SIMD128 has no instructions for halves.

func fromHalvesVector(dst *float32, x *byte, n int) {
	values, halves := unsafe.Slice(dst, n), unsafe.Slice(x, 2*n)
	for i := range values {
		values[i] = FromHalf(binary.LittleEndian.Uint16(halves[2*i:]))
	}
}

func fromBF16Vector(dst *float32, x *byte, n int) {
	values, encoded := unsafe.Slice(dst, n), unsafe.Slice(x, 2*n)
	for i := range values {
		values[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(encoded[2*i:])) << 16)
	}
}

func toHalvesVector(dst *byte, x *float32, n int) {
	halves := unsafe.Slice(dst, 2*n)
	for i, v := range unsafe.Slice(x, n) {
		binary.LittleEndian.PutUint16(halves[2*i:], ToHalf(v))
	}
}

// These are called only where isNative.

const absent = "simd: WebAssembly has no such kernel"

func addProductVector(_, _, _ *float32, _ int, _ float32) { panic(absent) }
func streamVector(*byte, int, int)                        { panic(absent) }
func spinIntegersVector(int)                              { panic(absent) }
func spinFloatsVector(int)                                { panic(absent) }
