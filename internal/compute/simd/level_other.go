//go:build !amd64 && !arm64 && !simd128

package simd

// Levels returns the levels that this processor runs, slowest first.
func Levels() []Level { return []Level{Go} }

const hasBF16 = false
