package simd

import "math"

// Each function here gives the leading whole vectors to the assembly and the
// rest to its Go loop, which at the Go level is everything. The split depends
// on the length alone, so an element's result does not depend on the other elements.

// Add adds x to dst.
func Add(dst, x []float32) {
	x = x[:len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		addVector(&dst[0], &x[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] += x[i]
	}
}

// Multiply multiplies dst by x.
func Multiply(dst, x []float32) {
	x = x[:len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		multiplyVector(&dst[0], &x[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] *= x[i]
	}
}

// AddSquares adds the squares of x to dst.
func AddSquares(dst, x []float32) {
	x = x[:len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		addSquaresVector(&dst[0], &x[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] += x[i] * x[i]
	}
}

// MultiplyAdd adds x × y to dst.
func MultiplyAdd(dst, x, y []float32) {
	x, y = x[:len(dst)], y[:len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		multiplyAddVector(&dst[0], &x[0], &y[0], n)
	}
	for i := n; i < len(dst); i++ {
		dst[i] += x[i] * y[i]
	}
}

// Affine sets dst to (x + shift) × scale.
func Affine(dst, x []float32, shift, scale float32) {
	x = x[:len(dst)]
	n := vectorPart(len(dst))
	if n > 0 {
		affineVector(&dst[0], &x[0], n, shift, scale)
	}
	for i := n; i < len(dst); i++ {
		dst[i] = (x[i] + shift) * scale
	}
}

// Dot returns the sum of x × y.
func Dot(x, y []float32) float32 {
	y = y[:len(x)]
	var sum float64
	n := vectorPart(len(x))
	if n > 0 {
		sum = float64(dotVector(&x[0], &y[0], n))
	}
	for i := n; i < len(x); i++ {
		sum += float64(x[i]) * float64(y[i])
	}
	return float32(sum)
}

// Sum returns the sum of x.
func Sum(x []float32) float32 {
	var sum float64
	n := vectorPart(len(x))
	if n > 0 {
		sum = float64(sumVector(&x[0], n))
	}
	for _, v := range x[n:] {
		sum += float64(v)
	}
	return float32(sum)
}

// Magnitude returns the largest absolute value, or a NaN if x has one.
func Magnitude(x []float32) float32 {
	var largest uint32 // as integers, floats of one sign keep their order, and NaN comes last
	n := vectorPart(len(x))
	if n > 0 {
		largest = math.Float32bits(magnitudeVector(&x[0], n))
	}
	for _, v := range x[n:] {
		largest = max(largest, math.Float32bits(v)&^(1<<31))
	}
	return math.Float32frombits(largest)
}

// SiLU replaces x with x × sigmoid(x).
func SiLU(x []float32) { sigmoidGate(x, 1, 0) }

// Sigmoid sets dst, which may not be x, to the sigmoid of x. Dividing SiLU is several times faster than math.Exp.
func Sigmoid(dst, x []float32) {
	x = x[:len(dst)]
	copy(dst, x)
	SiLU(dst)
	for i, v := range x {
		dst[i] /= v
		if v*v < 0x1p-60 {
			dst[i] = 0.5
		}
	}
}

// SquaredReLU replaces x with the square of its positive part. It has no branch to guess wrong, and keeps NaN.
func SquaredReLU(x []float32) {
	for i, v := range x {
		x[i] = (v + math.Float32frombits(math.Float32bits(v)&^(1<<31))) / 2
	}
	Multiply(x, x)
}

// The constants of gpt-oss's SwiGLU.
const (
	SwiGLULimit = 7
	SwiGLUAlpha = 1.702
)

// ClampedSiLU replaces x with y × sigmoid(SwiGLUAlpha × y), where y is x but at most SwiGLULimit.
func ClampedSiLU(x []float32) {
	for i, v := range x {
		if v > SwiGLULimit {
			x[i] = SwiGLULimit
		}
	}
	sigmoidGate(x, SwiGLUAlpha, 0)
}

// ClampedPlusOne brings x within SwiGLULimit of 0, and adds 1.
func ClampedPlusOne(x []float32) {
	for i, v := range x {
		if v*v > SwiGLULimit*SwiGLULimit {
			x[i] = float32(math.Copysign(SwiGLULimit, float64(v)))
		}
	}
	Affine(x, x, 1, 1)
}

// SoftCapScratch is the length of the buffer that SoftCap needs.
const SoftCapScratch = 512

// SoftCap replaces x with limit × tanh(x / limit). A value's bits do not depend on its place, since all go
// through whole vectors.
func SoftCap(x []float32, limit float32, scratch []float32) {
	arguments, sigmoids := scratch[:SoftCapScratch/2], scratch[SoftCapScratch/2:SoftCapScratch]
	for len(x) > 0 {
		count := copy(arguments, x)
		clear(arguments[count:])
		Affine(arguments, arguments, 0, 2/limit)
		Sigmoid(sigmoids, arguments)
		Affine(sigmoids, sigmoids, -0.5, 2*limit)
		copy(x, sigmoids[:count])
		x = x[count:]
	}
}

// GELU applies the tanh form of GELU, using (1 + tanh u) / 2 = sigmoid(2u).
func GELU(x []float32) {
	const linear = 2 * math.Sqrt2 / math.SqrtPi
	sigmoidGate(x, linear, linear*0.044715)
}

// sigmoidGate replaces x with x × sigmoid(linear × x + cubic × x³).
func sigmoidGate(x []float32, linear, cubic float32) {
	n := vectorPart(len(x))
	if n > 0 {
		sigmoidGateVector(&x[0], n, linear, cubic)
	}
	for i := n; i < len(x); i++ {
		v := float64(x[i])
		x[i] = float32(v / (1 + math.Exp(-v*(float64(linear)+float64(cubic)*v*v))))
	}
}

// RotateAdjacent turns each pair x[2i], x[2i+1]. The tables hold an angle twice:
// cos as (c, c) and sin as (-s, s).
func RotateAdjacent(x, cos, sin []float32) {
	cos, sin = cos[:len(x)], sin[:len(x)]
	n := vectorPart(len(x))
	if n > 0 {
		rotateAdjacentVector(&x[0], &cos[0], &sin[0], n)
	}
	for i := n; i+1 < len(x); i += 2 {
		x[i], x[i+1] = x[i]*cos[i]+x[i+1]*sin[i], x[i+1]*cos[i+1]+x[i]*sin[i+1]
	}
}

// RotateHalves turns each pair x[i], y[i] by the angle of cos[i] and sin[i].
func RotateHalves(x, y, cos, sin []float32) {
	y, cos, sin = y[:len(x)], cos[:len(x)], sin[:len(x)]
	n := vectorPart(len(x))
	if n > 0 {
		rotateHalvesVector(&x[0], &y[0], &cos[0], &sin[0], n)
	}
	for i := n; i < len(x); i++ {
		x[i], y[i] = x[i]*cos[i]-y[i]*sin[i], y[i]*cos[i]+x[i]*sin[i]
	}
}

// IsFinite reports whether x is neither NaN nor infinite. One such value spoils a Sum or a Dot, so those test a vector.
func IsFinite(x float32) bool { return !math.IsNaN(float64(x)) && !math.IsInf(float64(x), 0) }
