package simd

import "math"

// Hadamard multiplies each block of x by the normalized Walsh-Hadamard matrix, which is its own inverse.
// The size of a block is a power of two. Every level adds in one order, and so gives the same bits.
func Hadamard(x []float32, size int) {
	stride := 1
	if current != Go && size >= Width && len(x) > 0 {
		hadamardVector(&x[0], len(x)/Width*Width)
		stride = Width
	}
	Butterflies(x, stride, size)
	Affine(x, x, 0, float32(1/math.Sqrt(float64(size))))
}

// Butterflies takes each block of x as rows of stride floats, and multiplies its columns by the
// Walsh-Hadamard matrix of 1 and -1. The number of rows is a power of two.
func Butterflies(x []float32, stride, size int) {
	for ; stride < size; stride *= 2 {
		for first := 0; first < len(x); first += 2 * stride {
			butterfly(x[first:][:stride], x[first+stride:][:stride])
		}
	}
}

// butterfly replaces x and y with their sum and their difference.
func butterfly(x, y []float32) {
	n := vectorPart(len(x))
	if n > 0 {
		butterflyVector(&x[0], &y[0], n)
	}
	for i := n; i < len(x); i++ {
		x[i], y[i] = x[i]+y[i], x[i]-y[i]
	}
}
