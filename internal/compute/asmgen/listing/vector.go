package listing

// VectorSignatures has those of package simd's kernels that every processor has, which are
// what running a model takes. Where n counts floats it is a positive multiple of
// simd.Width. A run is simd.RunWidth floats, and the next starts stride floats later.
var VectorSignatures = map[string]string{
	"add":            "(dst, x *float32, n int)",
	"multiply":       "(dst, x *float32, n int)",
	"addSquares":     "(dst, x *float32, n int)",
	"multiplyAdd":    "(dst, x, y *float32, n int)",
	"affine":         "(dst, x *float32, n int, shift, scale float32)",
	"dot":            "(x, y *float32, n int) float32",
	"sum":            "(x *float32, n int) float32",
	"magnitude":      "(x *float32, n int) float32",
	"sigmoidGate":    "(x *float32, n int, linear, cubic float32)",
	"rotateAdjacent": "(x, cos, sin *float32, n int)",
	"rotateHalves":   "(x, y, cos, sin *float32, n int)",
	"butterfly":      "(x, y *float32, n int)",
	"hadamard":       "(x *float32, n int)",
	"scan":           scanSignature,
	"scanDelta":      scanSignature,
	"maximum":        "(x *float32, runs, stride int) float32",
	"exponentiate":   "(x *float32, runs, stride int, shift, scale float32) float32",
	"fromHalves":     "(dst *float32, x *byte, n int)",
	"fromBF16":       "(dst *float32, x *byte, n int)",
	"toHalves":       "(dst *byte, x *float32, n int)",
	"addProduct":     "(out, a, b *float32, n int, factor float32)",
	"stream":         "(x *byte, lines, ahead int)",
	"spinIntegers":   "(turns int)",
	"spinFloats":     "(turns int)",
}

// The number of rows is even.
const scanSignature = "(out, next, state, query, key, value, factors *float32, rows int)"

// ScanStrip is simd's constant of that name.
const ScanStrip = 32

// These are the offsets in bytes of a scan's factors.
const (
	ScanDecay = 4 * iota
	ScanRate
	ScanErase
	ScanGain
	ScanSkip
)

// SpinRegisters is how many independent products a turn of a spin kernel makes. It is
// simd's constant of that name.
const SpinRegisters = 12

// These are the signatures of the kernels behind simd.ToBytes and simd.AddByteProduct, and simd.ByteHeader.
const (
	ToBytesSignature     = "(dst, x *float32, rows, stride int)"
	ByteProductSignature = "(out, a, b *float32, n int)"
	ByteHeader           = 2
)
