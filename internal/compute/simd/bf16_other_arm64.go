//go:build !linux

package simd

// Apple's processors multiply bfloat16 no faster than floats.
const hasBF16 = false
