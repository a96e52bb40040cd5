package simd

import "encoding/binary"

// TransposeHalves takes RunWidth rows of 16-bit values, which lie stride bytes apart, and writes
// their first columns one after another. The number of columns is a multiple of 8.
func TransposeHalves(dst, src []byte, columns, stride int) {
	dst, src = dst[:2*columns*RunWidth], src[:(RunWidth-1)*stride+2*columns]
	if isX86() {
		transposeHalvesVector(&dst[0], &src[0], columns, stride)
		return
	}
	const evenHalves, columnBytes = 0x0000ffff0000ffff, 2 * RunWidth
	order := binary.LittleEndian
	for row := 0; row < RunWidth; row += 4 {
		for column := 0; column < columns; column += 4 {
			from, to := src[row*stride+2*column:], dst[column*columnBytes+2*row:][:3*columnBytes+8]
			a, b := exchange(order.Uint64(from), order.Uint64(from[stride:]), 16, evenHalves)
			c, d := exchange(order.Uint64(from[2*stride:]), order.Uint64(from[3*stride:]), 16, evenHalves)
			a, c = exchange(a, c, 32, evenWord)
			b, d = exchange(b, d, 32, evenWord)
			order.PutUint64(to, a)
			order.PutUint64(to[columnBytes:], b)
			order.PutUint64(to[2*columnBytes:], c)
			order.PutUint64(to[3*columnBytes:], d)
		}
	}
}

// TransposeWords is TransposeHalves for 32-bit values, in each of which it flips some bits.
func TransposeWords(dst, src []byte, columns, stride int, flip uint32) {
	dst, src = dst[:4*columns*RunWidth], src[:(RunWidth-1)*stride+4*columns]
	if isX86() {
		transposeWordsVector(&dst[0], &src[0], columns, stride, flip)
		return
	}
	const columnBytes = 4 * RunWidth
	order, flips := binary.LittleEndian, uint64(flip)<<32|uint64(flip)
	for row := 0; row < RunWidth; row += 2 {
		for column := 0; column < columns; column += 2 {
			from, to := src[row*stride+4*column:], dst[column*columnBytes+4*row:][:columnBytes+8]
			a, b := exchange(order.Uint64(from), order.Uint64(from[stride:]), 32, evenWord)
			order.PutUint64(to, a^flips)
			order.PutUint64(to[columnBytes:], b^flips)
		}
	}
}

const evenWord = 0xffffffff

// exchange swaps the odd fields of a with the even fields of b. A field has some bits.
func exchange(a, b uint64, bits int, even uint64) (_, _ uint64) {
	change := (a>>bits ^ b) & even
	return a ^ change<<bits, b ^ change
}

func isX86() bool { return current == AVX2 || current == AVX512 }
