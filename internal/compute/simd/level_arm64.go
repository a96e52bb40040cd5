package simd

import "golang.org/x/sys/cpu"

// Levels returns the levels that this processor runs, slowest first.
func Levels() []Level {
	if cpu.ARM64.HasASIMDDP {
		return []Level{Go, NEON}
	}
	return []Level{Go}
}

const hasBF16 = false
