package simd

import (
	"runtime"

	"golang.org/x/sys/cpu"
)

// Levels returns the levels that this processor runs, slowest first.
func Levels() []Level {
	if cpu.ARM64.HasASIMDDP {
		return []Level{Go, NEON}
	}
	return []Level{Go}
}

// HasI8MM reports whether the processor multiplies small matrices of bytes faster than it takes dot products.
// Apple's have the instruction, but gain nothing by it. The sums are exact either way, so no bit depends on it.
func HasI8MM() bool { return cpu.ARM64.HasI8MM && runtime.GOOS != "darwin" }

func toBytes(dst, x *float32, rows, stride int) {
	if HasI8MM() {
		toBytesI8MM(dst, x, rows, stride)
	} else {
		toBytesNEON(dst, x, rows, stride)
	}
}

func addByteProduct(out, a, b *float32, n int) {
	if HasI8MM() {
		addByteProductI8MM(out, a, b, n)
	} else {
		addByteProductNEON(out, a, b, n)
	}
}
