package engine

import (
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
)

// Teacher is a model to imitate, of the same vocabulary and on the same threads.
type Teacher struct {
	Model *Native
	// States has its final states for each chunk, [tokens][Width].
	States [][]float32
}

// toDivergenceGradient replaces the probabilities p with the gradient of KL(teacher ‖ p)
// at the logits, and returns that divergence.
func toDivergenceGradient(p, teacher []float32) float32 {
	// The teacher's rarest tokens are left out of the sum: they add next to nothing, and are most of its logarithms.
	const rare, run = 1e-7, 64
	var sum float64
	for first := 0; first < len(p); first += run {
		part := teacher[first:min(len(p), first+run)]
		if simd.Magnitude(part) < rare {
			continue
		}
		for i, want := range part {
			if want >= rare { // each term is at least 0, and the last two cancel in the whole sum
				got := max(float64(p[first+i]), 1e-30)
				sum += float64(want)*math.Log(float64(want)/got) - float64(want) + got
			}
		}
	}
	simd.Affine(teacher, teacher, 0, -1)
	simd.Add(p, teacher)
	return float32(sum)
}
