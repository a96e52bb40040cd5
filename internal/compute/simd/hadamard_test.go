package simd

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestHadamardIsSylvestersMatrixWithTheSameBitsAtEveryLevel(t *testing.T) {
	defer Use(Current())
	random := rand.New(rand.NewPCG(1, 2))
	for size := 1; size <= 256; size *= 2 {
		x := make([]float32, 3*size)
		for i := range x {
			x[i] = float32(random.NormFloat64())
		}
		Use(Go)
		reference := slices.Clone(x)
		Hadamard(reference, size)
		for i, got := range reference {
			var sum float64
			for j, v := range x[i/size*size:][:size] {
				sum += float64(v) * float64(1-2*(bits.OnesCount(uint(i%size&j))%2))
			}
			if want := sum / math.Sqrt(float64(size)); math.Abs(float64(got)-want) > 1e-5 {
				t.Fatalf("size %d: value %d is %g, want %g", size, i, got, want)
			}
		}
		for _, level := range Levels() {
			Use(level)
			got := slices.Clone(x)
			Hadamard(got, size)
			if !slices.Equal(got, reference) {
				t.Errorf("size %d: %s differs from Go", size, level)
			}
		}
	}
}
