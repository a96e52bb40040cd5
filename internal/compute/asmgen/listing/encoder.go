package listing

// EncoderSignatures has those of package simd's kernels that the encoders take. WebAssembly lacks them.
var EncoderSignatures = map[string]string{
	"try":            "(x, weights *float32, n int, trial *float32, low, high float32)",
	"tryLadder":      "(x, weights *float32, n int, trial, ladder *float32)",
	"feed":           "(x *float32, n int, weights, spread *float32, stride int, trial *float32, low, high float32)",
	"feedLadder":     "(x *float32, n int, weights, spread *float32, stride int, trial, ladder *float32)",
	"refitStep":      "(best, trial *float32)",
	"summarize":      "(out, x, weights *float32, n int)",
	"weigh":          "(weights, x, importance *float32, n int, limit, share float32)",
	"spread":         "(x *float32, n int, errors, factors *float32)",
	"nearestOfEight": nearestSignature,
	"nearestOfFour":  nearestSignature,
	"signs":          "(signs, x, weights *float32, flip float32)",
	"keepBetter":     "(best, other *float32, n int)",
	"settle":         "(x *float32, n int, q, step, weights, spread *float32, stride int, loss *float32)",
}

const nearestSignature = "(x, weights, signs, step, levels *float32, runs *uint16, count int, tables, q, sums *float32)"

const (
	// Cell is simd's constant of that name.
	Cell = 8
	// HalfMask is the bits of a loss that hold a first half's number.
	HalfMask = 127
)

// These are sizes and offsets in a simd.Search, in bytes.
const (
	QuarterBytes = 9 * 64
	HalvesAt     = 4 * QuarterBytes
	HalfBytes    = 81 * 64
)
