package simd

// Loops that do nothing but reach one of the machine's limits, to be timed.

const spinRegisters = 12

var registerBytes = [LevelCount]int{AVX2: 32, AVX512: 64, NEON: 16}

// Stream brings all of x, which is whole cache lines, from memory. On x86 it prefetches ahead bytes on.
func Stream(x []byte, ahead int) (sum byte) {
	if isNative() {
		streamVector(&x[0], len(x)/64, ahead)
		return 0
	}
	for at := 0; at < len(x); at += 64 {
		sum += x[at]
	}
	return sum
}

// SpinIntegers multiplies and adds 8-bit numbers in registers, and returns how many
// pairs it took. At the Go level that is none.
func SpinIntegers(turns int) int {
	if isNative() {
		spinIntegersVector(turns)
	}
	return turns * spinRegisters * registerBytes[current]
}

// SpinFloats is SpinIntegers for float32.
func SpinFloats(turns int) int {
	if isNative() {
		spinFloatsVector(turns)
	}
	return turns * spinRegisters * registerBytes[current] / 4
}
