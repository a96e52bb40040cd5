package write

import (
	"encoding/binary"

	"github.com/zenlm/zq/gguf"
)

// allFinite reports whether data, if of a float type, is free of NaNs and infinities.
//
// It takes eight bytes at a time. Adding one to an exponent carries into the
// sign's place only if the exponent is all ones.
func allFinite(t gguf.Type, data []byte) bool {
	var exponents, ones uint64
	switch t {
	case gguf.F32:
		exponents, ones = 0x7f800000_7f800000, 0x00800000_00800000
	case gguf.F16:
		exponents, ones = 0x7c00_7c00_7c00_7c00, 0x0400_0400_0400_0400
	case gguf.BF16:
		exponents, ones = 0x7f80_7f80_7f80_7f80, 0x0080_0080_0080_0080
	default:
		return true
	}
	var sums uint64
	for ; len(data) >= 8; data = data[8:] {
		sums |= binary.LittleEndian.Uint64(data)&exponents + ones
	}
	var tail [8]byte
	copy(tail[:], data)
	sums |= binary.LittleEndian.Uint64(tail[:])&exponents + ones
	return sums&^exponents == 0
}
