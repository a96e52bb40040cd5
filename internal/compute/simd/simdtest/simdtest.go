// Package simdtest runs a test at every kernel level. Only tests import it.
package simdtest

import (
	"math/rand/v2"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
)

// EachLevel runs test as a subtest at each level that the processor has.
func EachLevel(t *testing.T, test func(t *testing.T)) {
	t.Helper()
	defer simd.Use(simd.Current())
	for _, level := range simd.Levels() {
		simd.Use(level)
		t.Run(level.String(), test)
	}
}

// Bell returns values of mean 0 and variance 1. They are sums of integers, so
// unlike NormFloat64's they are the same on every processor.
func Bell(random *rand.Rand, count int) []float32 {
	x := make([]float32, count)
	for i := range x {
		sum := 0
		for range 12 {
			sum += random.IntN(1<<16 + 1)
		}
		x[i] = float32(sum-6<<16) / (1 << 16)
	}
	return x
}
