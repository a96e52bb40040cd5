package main

import (
	"math"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
)

const (
	width    = 16 // simd.Width
	runWidth = 32 // simd.RunWidth
)

// The kernels that running a model takes. They mean what those of command vector do.
var vectorKernels = []kernel{
	{"add", update(func(k *Kernel, dst, x V) { k.Do(FADD, dst, dst, x) })},
	{"multiply", update(func(k *Kernel, dst, x V) { k.Do(FMUL, dst, dst, x) })},
	{"addSquares", update(func(k *Kernel, dst, x V) { k.Do(FMLA, dst, x, x) })},
	{"multiplyAdd", multiplyAdd},
	{"affine", affine},
	{"dot", total(func(k *Kernel, sum V, v []V) { k.Do(FMLA, sum, v[0], v[1]) }, "x", "y")},
	{"sum", total(func(k *Kernel, sum V, v []V) { k.Do(FADD, sum, sum, v[0]) }, "x")},
	{"magnitude", magnitude},
	{"sigmoidGate", sigmoidGate},
	{"rotateAdjacent", rotateAdjacent},
	{"rotateHalves", rotateHalves},
	{"butterfly", butterfly},
	{"hadamard", hadamard},
	{"scan", scan(false)},
	{"scanDelta", scan(true)},
	{"maximum", maximum},
	{"exponentiate", exponentiate},
	{"fromHalves", widen(gguf.F16)},
	{"fromBF16", widen(gguf.BF16)},
	{"toHalves", toHalves},
	{"addProduct", addProduct},
	{"stream", stream},
	{"spinIntegers", spin(SDOT)},
	{"spinFloats", spin(FMLA)},
}

// each loops over the argument n. body gets a register's worth of each named float32
// array, and its place among those of one turn; the first few arrays are then stored.
func each(k *Kernel, stored int, names []string, body func(v []V, place int)) {
	var pointers []R
	for _, name := range names {
		pointers = append(pointers, k.Integer(name))
	}
	v := k.Vectors(len(names))
	k.Loop(k.Integer("n"), width, func() {
		for place := range width / Lanes {
			for i, pointer := range pointers {
				k.Load(v[i], Bytes, pointer, place*Bytes)
			}
			body(v, place)
			for i, pointer := range pointers[:stored] {
				k.Store(v[i], Bytes, pointer, place*Bytes)
			}
		}
		k.Advance(4*width, pointers...)
	})
}

func update(operation func(k *Kernel, dst, x V)) func(*Kernel) {
	return func(k *Kernel) { each(k, 1, []string{"dst", "x"}, func(v []V, _ int) { operation(k, v[0], v[1]) }) }
}

func multiplyAdd(k *Kernel) {
	each(k, 1, []string{"dst", "x", "y"}, func(v []V, _ int) { k.Do(FMLA, v[0], v[1], v[2]) })
}

func affine(k *Kernel) {
	shift, scale := k.Broadcast("shift"), k.Broadcast("scale")
	each(k, 1, []string{"dst", "x"}, func(v []V, _ int) {
		k.Do(FADD, v[0], v[1], shift)
		k.Do(FMUL, v[0], v[0], scale)
	})
}

func total(add func(k *Kernel, sum V, v []V), names ...string) func(*Kernel) {
	return func(k *Kernel) {
		sums := k.Vectors(width / Lanes)
		k.Zero(sums...)
		each(k, 0, names, func(v []V, place int) { add(k, sums[place], v) })
		for _, sum := range sums[1:] {
			k.Do(FADD, sums[0], sums[0], sum)
		}
		giveSum(k, sums[0])
	}
}

func giveSum(k *Kernel, v V) {
	k.Do(FADDP, v, v, v)
	k.Do(FADDP, v, v, v)
	k.Give(v)
}

func magnitude(k *Kernel) {
	largest := k.Vector()
	k.Zero(largest)
	each(k, 0, []string{"x"}, func(v []V, _ int) {
		k.Do(FABS, v[0], v[0])
		k.Do(SMAX, largest, largest, v[0])
	})
	k.Do(SMAXV, largest, largest)
	k.Give(largest)
}

func rotateAdjacent(k *Kernel) {
	partner := k.Vector()
	each(k, 1, []string{"x", "cos", "sin"}, func(v []V, _ int) {
		k.Do(REV64, partner, v[0])
		k.Do(FMUL, v[0], v[0], v[1])
		k.Do(FMLA, v[0], partner, v[2])
	})
}

func rotateHalves(k *Kernel) {
	x := k.Vector()
	each(k, 2, []string{"x", "y", "cos", "sin"}, func(v []V, _ int) {
		k.Move(x, v[0])
		k.Do(FMUL, v[0], x, v[2])
		k.Do(FMLS, v[0], v[1], v[3])
		k.Do(FMUL, v[1], v[1], v[2])
		k.Do(FMLA, v[1], x, v[3])
	})
}

// newExp loads some constants, and returns a function that replaces x with its
// exponential, in the steps of command vector.
func newExp(k *Kernel) func(x V) {
	const ln2High = 0x1.63p-1
	low, high, log2E, bias := k.Float(-88), k.Float(88), k.Float(math.Log2E), k.Words(127)
	ln2 := []V{k.Float(ln2High), k.Float(math.Ln2 - ln2High)}
	var terms []V
	for _, factorial := range []float32{720, 120, 24, 6, 2, 1, 1} {
		terms = append(terms, k.Float(1/factorial))
	}
	power, sums := k.Vector(), k.Vectors(2)
	return func(x V) {
		k.Do(FMAX, x, x, low)
		k.Do(FMIN, x, x, high)
		k.Do(FMUL, power, x, log2E)
		k.Do(FRINTN, power, power)
		for _, part := range ln2 {
			k.Do(FMLS, x, power, part)
		}
		series := terms[0]
		for i, term := range terms[1:] {
			k.Move(sums[i%2], term)
			k.Do(FMLA, sums[i%2], series, x)
			series = sums[i%2]
		}
		k.Do(FCVTNS, power, power)
		k.Do(ADD, power, power, bias)
		k.Shift(power, power, 32, 23)
		k.Do(FMUL, x, series, power)
	}
}

func sigmoidGate(k *Kernel) {
	linear, cubic, one, exp := k.Broadcast("linear"), k.Broadcast("cubic"), k.Float(1), newExp(k)
	minusLinear, y, spare := k.Vector(), k.Vector(), k.Vector()
	k.Zero(minusLinear)
	k.Do(FSUB, minusLinear, minusLinear, linear)
	each(k, 1, []string{"x"}, func(v []V, _ int) {
		k.Do(FMUL, spare, v[0], cubic)
		k.Move(y, minusLinear)
		k.Do(FMLS, y, spare, v[0])
		k.Do(FMUL, y, y, v[0])
		exp(y)
		k.Do(FADD, y, y, one)
		k.Do(FDIV, v[0], v[0], y)
	})
}

// eachRun calls body with each register's worth of the runs of x, and its place.
func eachRun(k *Kernel, body func(v V, x R, offset int)) {
	x, stride, v := k.Integer("x"), k.Integer("stride"), k.Vector()
	k.Loop(k.Integer("runs"), 1, func() {
		for offset := 0; offset < 4*runWidth; offset += Bytes {
			k.Load(v, Bytes, x, offset)
			body(v, x, offset)
		}
		k.AddIndex(x, stride, 2)
	})
}

func maximum(k *Kernel) {
	largest := k.Float(float32(math.Inf(-1)))
	eachRun(k, func(v V, _ R, _ int) { k.Do(FMAX, largest, largest, v) })
	k.Do(FMAXV, largest, largest)
	k.Give(largest)
}

func exponentiate(k *Kernel) {
	shift, scale, exp, sum := k.Broadcast("shift"), k.Broadcast("scale"), newExp(k), k.Vector()
	k.Zero(sum)
	eachRun(k, func(v V, x R, offset int) {
		k.Do(FADD, v, v, shift)
		k.Do(FMUL, v, v, scale)
		exp(v)
		k.Store(v, Bytes, x, offset)
		k.Do(FADD, sum, sum, v)
	})
	giveSum(k, sum)
}

func widen(t gguf.Type) func(*Kernel) {
	return func(k *Kernel) {
		dst, x, v := k.Integer("dst"), k.Integer("x"), k.Vectors(2)
		k.Loop(k.Integer("n"), 2*Lanes, func() {
			loadFloats(k, t, v, x, 0)
			k.Store(v[0], Bytes, dst, 0)
			k.Store(v[1], Bytes, dst, Bytes)
			k.Advance(Bytes, x)
			k.Advance(2*Bytes, dst)
		})
	}
}

func toHalves(k *Kernel) {
	dst, x, v := k.Integer("dst"), k.Integer("x"), k.Vectors(2)
	k.Loop(k.Integer("n"), 2*Lanes, func() {
		loadFloats(k, gguf.F32, v, x, 0)
		k.Do(FCVTN, v[0], v[0])
		k.Do(FCVTN.High(), v[0], v[1])
		k.Store(v[0], Bytes, dst, 0)
		k.Advance(2*Bytes, x)
		k.Advance(Bytes, dst)
	})
}

// addProduct keeps half of each of four rows of out in registers, and makes as many
// passes as cover it.
func addProduct(k *Kernel) {
	const rowBytes, vectors = 4 * runWidth, runWidth / Lanes / 2
	factor, values, columns, sums := k.Broadcast("factor"), k.Vector(), k.Vectors(vectors), k.Vectors(Lanes*vectors)
	for offset := 0; offset < rowBytes; offset += vectors * Bytes {
		out, firstA := k.Integer("out"), k.Integer("a")
		k.Repeat(runWidth/Lanes, func() {
			a, b := k.Copy(firstA), k.Integer("b")
			k.Zero(sums...)
			k.Loop(k.Integer("n"), 1, func() {
				k.Load(values, Bytes, a, 0)
				for i, column := range columns {
					k.Load(column, Bytes, b, offset+i*Bytes)
					for row := range Lanes {
						k.ByLane(FMLALane, sums[row*vectors+i], column, values, row)
					}
				}
				k.Advance(rowBytes, a, b)
			})
			for i, sum := range sums {
				at := i/vectors*rowBytes + offset + i%vectors*Bytes
				k.Load(values, Bytes, out, at)
				k.Do(FMLA, values, sum, factor)
				k.Store(values, Bytes, out, at)
			}
			k.Advance(Lanes*rowBytes, out)
			k.Advance(Bytes, firstA)
		})
	}
}

func stream(k *Kernel) {
	x, v := k.Integer("x"), k.Vector()
	k.Loop(k.Integer("lines"), 1, func() {
		k.Load(v, Bytes, x, 0)
		k.Advance(64, x)
	})
}

func spin(product Op) func(*Kernel) {
	return func(k *Kernel) {
		v := k.Vectors(1 + listing.SpinRegisters)
		k.Zero(v...)
		k.Loop(k.Integer("turns"), 1, func() {
			for _, sum := range v[1:] {
				k.Do(product, sum, v[0], v[0])
			}
		})
	}
}
