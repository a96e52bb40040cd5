package simd

import "math"

// HasShorts reports whether the functions for 16-bit integers may be called. Those
// multiply at up to twice the rate of floats.
func HasShorts() bool { return current == AVX2 }

// ShortStep returns the step at which to round a vector, given the sum of its squares.
// It makes the vector's length fit 16 bits. So every element fits, and by the
// Cauchy-Schwarz inequality the product of two such vectors fits 32 bits: one scale serves
// all of a vector, and the sums are exact. Rounding moves 8,192 elements by under 1/1,000
// of their length. A sum that is not finite gives a step that is not, and so does each product.
func ShortStep(squares float32) float32 {
	const length, least = 32700, 1e-19 // the square of less than that would have been lost
	return max(float32(math.Sqrt(float64(squares)))/length, least)
}

// ToShorts rounds x × scale, whose length is a multiple of Width.
func ToShorts(dst []int16, x []float32, scale float32) {
	toShortsAVX2(&dst[0], &x[:len(dst)][0], len(dst), scale)
}

// ScaleSums replaces the 32-bit integers whose bits sums holds with themselves × steps × step.
// Their number is a multiple of Width.
func ScaleSums(sums, steps []float32, step float32) {
	scaleSumsAVX2(&sums[0], &steps[:len(sums)][0], len(sums), step)
}

// PairShorts rounds a run of a and of b, times one of scales, and puts them side by side in
// each word of one run.
func PairShorts(dst, a, b, scales []float32) {
	pairShortsAVX2(&dst[:RunWidth][0], &a[:RunWidth][0], &b[:RunWidth][0], &scales[:RunWidth][0])
}

// AddShortProduct is AddProduct for a multiple of 4 rows that PairShorts has made, with each column's step.
func AddShortProduct(out, a, b, aSteps, bSteps []float32) {
	const depth = 2 * productDepth
	for first := 0; first < len(a); first += depth {
		end := min(len(a), first+depth)
		addShortProductAVX2(&out[:RunWidth*RunWidth][0], &a[first], &b[first:end][0], (end-first)/RunWidth,
			&aSteps[:RunWidth][0], &bSteps[:RunWidth][0])
	}
}
