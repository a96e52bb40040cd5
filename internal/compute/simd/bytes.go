package simd

// ByteHeader is the number of runs that ToBytes puts before its bytes: each column's step, and
// what a kernel for unsigned bytes takes off its sums.
const ByteHeader = 2

// HasBytes reports whether ToBytes and AddByteProduct may be called. They do the work of
// AddProduct in a quarter of the time or less.
func HasBytes() bool { return current == AVX512 || current == NEON }

// ToBytes rounds a run of each of some rows, a multiple of 8, which lie stride floats apart.
// A column's largest magnitude becomes 127. dst gets ByteHeader runs, and then one for every four rows.
// A value that is not finite gives a step that is not, and so does each product.
func ToBytes(dst, x []float32, rows, stride int) {
	dst, x = dst[:(ByteHeader+rows/4)*RunWidth], x[:(rows-1)*stride+RunWidth]
	toBytes(&dst[0], &x[0], rows, stride)
}

// AddByteProduct is AddProduct for what two calls of ToBytes have made of as many rows.
func AddByteProduct(out, a, b []float32) {
	addByteProduct(&out[:RunWidth*RunWidth][0], &a[0], &b[:len(a)][0], len(a)/RunWidth-ByteHeader)
}
