package simd

import "math"

// HasInt16 reports whether the functions for 16-bit integers may be called. Those
// multiply at up to twice the rate of floats.
func HasInt16() bool { return current == AVX2 }

// Int16Step returns the step at which to round a vector, given the sum of its squares.
// It makes the vector's length fit 16 bits. So every element fits, and by the
// Cauchy-Schwarz inequality the product of two such vectors fits 32 bits: one scale serves
// all of a vector, and the sums are exact. Rounding moves 8,192 elements by under 1/1,000
// of their length. A sum that is not finite gives a step that is not, and so does each product.
func Int16Step(squares float32) float32 {
	const length, least = 32700, 1e-19 // the square of less than that would have been lost
	return max(float32(math.Sqrt(float64(squares)))/length, least)
}

// ToInt16 rounds x × scale, whose length is a multiple of Width.
func ToInt16(dst []int16, x []float32, scale float32) {
	toInt16AVX2(&dst[0], &x[:len(dst)][0], len(dst), scale)
}

// ScaleSums replaces the 32-bit integers whose bits sums holds with themselves × steps × step.
// Their number is a multiple of Width.
func ScaleSums(sums, steps []float32, step float32) {
	scaleSumsAVX2(&sums[0], &steps[:len(sums)][0], len(sums), step)
}

// PairInt16 rounds a run of a and of b, times one of scales, and puts them side by side in
// each word of one run.
func PairInt16(dst, a, b, scales []float32) {
	pairInt16AVX2(&dst[:RunWidth][0], &a[:RunWidth][0], &b[:RunWidth][0], &scales[:RunWidth][0])
}

// AddInt16Product is AddProduct for a multiple of 4 rows that PairInt16 has made, with each column's step.
func AddInt16Product(out, a, b, aSteps, bSteps []float32) {
	const depth = 2 * productDepth
	for first := 0; first < len(a); first += depth {
		end := min(len(a), first+depth)
		addInt16ProductAVX2(&out[:RunWidth*RunWidth][0], &a[first], &b[first:end][0], (end-first)/RunWidth,
			&aSteps[:RunWidth][0], &bSteps[:RunWidth][0])
	}
}
