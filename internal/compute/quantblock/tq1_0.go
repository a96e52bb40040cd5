package quantblock

import "github.com/zenlm/zq/gguf"

// A byte is a fraction of 256, and its leading digits in base 3 are codes. A run
// of bytes gives its first digits to consecutive columns, then its second ones.
var tq1_0 = &Format{
	Type: gguf.TQ1_0,
	Grid: ternary,
	d:    52,
	read: func(src []byte, b *Block) {
		b.Scales = ternaryScales
		codes := b.Codes[:]
		for _, run := range [...]struct{ bytes, digits int }{{32, 5}, {16, 5}, {4, 4}} {
			for i, fraction := range src[:run.bytes] {
				for digit := range run.digits {
					codes[digit*run.bytes+i] = uint8(3 * uint16(fraction) >> 8)
					fraction *= 3
				}
			}
			src, codes = src[run.bytes:], codes[run.bytes*run.digits:]
		}
	},
}
