package simd

import "math"

// RunWidth is the length of one piece of a Runs.
const RunWidth = 32

// Runs is a vector stored in pieces of RunWidth floats, Stride floats apart.
type Runs struct {
	Data          []float32
	Count, Stride int // Count is at least 1
}

// Run returns one piece.
func (r Runs) Run(index int) []float32 { return r.Data[index*r.Stride:][:RunWidth] }

// Maximum returns the largest element. What it does with a NaN is not defined.
func (r Runs) Maximum() float32 {
	largest := r.Run(r.Count - 1)[0]
	if current != Go {
		return maximumVector(&r.Data[0], r.Count, r.Stride)
	}
	for index := range r.Count {
		for _, v := range r.Run(index) {
			largest = max(largest, v)
		}
	}
	return largest
}

// Exponentiate replaces each x with exp((x + shift) × scale), which must not
// overflow, and returns the sum. Minus infinity becomes exactly 0, so a masked
// tail of any length leaves the sum's bits alone. A NaN stays one.
func (r Runs) Exponentiate(shift, scale float32) float32 {
	_ = r.Run(r.Count - 1)
	if current != Go {
		return exponentiateVector(&r.Data[0], r.Count, r.Stride, shift, scale)
	}
	var sum float64
	for index := range r.Count {
		run := r.Run(index)
		for i, v := range run {
			run[i] = float32(math.Exp(float64((v + shift) * scale)))
			sum += float64(run[i])
		}
	}
	return float32(sum)
}
