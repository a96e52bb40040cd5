package simd

// HasPairs reports whether Pair and AddPairProduct may be called. They do the work of
// Affine and AddProduct in half the time, on values rounded to 8 significant bits.
func HasPairs() bool { return current == AVX512 && hasBF16 }

// Pair rounds a run of a and of b, times their scales, to bfloat16, and puts them side
// by side in each word of one run.
func Pair(dst, a, b []float32, aScale, bScale float32) {
	pairAVX512(&dst[:RunWidth][0], &a[:RunWidth][0], &b[:RunWidth][0], aScale, bScale)
}

// AddPairProduct is AddProduct for rows that Pair has made, each of which counts as two.
func AddPairProduct(out, a, b []float32, factor float32) {
	for first := 0; first < len(a); first += productDepth {
		end := min(len(a), first+productDepth)
		addPairProductAVX512(&out[:RunWidth*RunWidth][0], &a[first], &b[first:end][0], (end-first)/RunWidth, factor)
	}
}
