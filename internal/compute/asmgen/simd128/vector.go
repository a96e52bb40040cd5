package main

import (
	"math"

	. "github.com/zenlm/zq/internal/compute/asmgen/wasm"
)

const (
	width    = 16 // simd.Width
	runWidth = 32 // simd.RunWidth
)

// Added to a small float, rounder leaves the nearest integer in its low bits.
var rounder = Floats(0x1.8p23)

// The kernels that decoding spends time in. They mean what those of command vector do.
var vectorKernels = []struct {
	name string
	body func(kernel)
}{
	{"add", update(func(dst, x Local) Code { return FAdd(dst, x) })},
	{"multiply", update(func(dst, x Local) Code { return FMultiply(dst, x) })},
	{"addSquares", update(func(dst, x Local) Code { return FAdd(dst, FMultiply(x, x)) })},
	{"multiplyAdd", multiplyAdd},
	{"affine", affine},
	{"dot", total(FAdd, FMultiply, "x", "y")},
	{"sum", total(FAdd, func(v ...Code) Code { return v[0] }, "x")},
	{"magnitude", total(Max, FAbsolute, "x")},
	{"sigmoidGate", sigmoidGate},
	{"rotateAdjacent", rotateAdjacent},
	{"rotateHalves", rotateHalves},
	{"butterfly", butterfly},
	{"hadamard", hadamard},
	{"scan", scan(false)},
	{"scanDelta", scan(true)},
	{"maximum", maximum},
	{"exponentiate", exponentiate},
}

// each loops over the argument n. body gets a vector of each named array, and returns
// new values for the first few.
func (k kernel) each(names []string, body func(v []Local) []Code) {
	k.Loop(k.argument["n"], Lanes, func() {
		var pointers, values []Local
		for i, name := range names {
			pointers = append(pointers, k.argument[name])
			values = append(values, k.Let(Vector, Load(pointers[i], 0)))
		}
		for i, result := range body(values) {
			k.Do(Store(pointers[i], 0, result))
		}
		k.Advance(Bytes, pointers...)
	})
}

func (k kernel) splat(name string) Local { return k.Let(Vector, SplatFloat(k.argument[name])) }

func update(operation func(dst, x Local) Code) func(kernel) {
	return func(k kernel) {
		k.each([]string{"dst", "x"}, func(v []Local) []Code { return []Code{operation(v[0], v[1])} })
	}
}

func multiplyAdd(k kernel) {
	k.each([]string{"dst", "x", "y"}, func(v []Local) []Code { return []Code{FAdd(v[0], FMultiply(v[1], v[2]))} })
}

func affine(k kernel) {
	shift, scale := k.splat("shift"), k.splat("scale")
	update(func(_, x Local) Code { return FMultiply(FAdd(x, shift), scale) })(k)
}

func total(combine, term Op, names ...string) func(kernel) {
	return func(k kernel) {
		all := k.Let(Vector, Words(0))
		k.each(names, func(v []Local) []Code {
			k.Set(all, combine(all, term(v...)))
			return nil
		})
		k.Do(FirstFloat(k.Fold(combine, all)))
	}
}

func rotateAdjacent(k kernel) {
	k.each([]string{"x", "cos", "sin"}, func(v []Local) []Code {
		return []Code{FAdd(FMultiply(v[0], v[1]), FMultiply(Exchange(v[0], 1), v[2]))}
	})
}

func rotateHalves(k kernel) {
	k.each([]string{"x", "y", "cos", "sin"}, func(v []Local) []Code {
		return []Code{
			FSubtract(FMultiply(v[0], v[2]), FMultiply(v[1], v[3])),
			FAdd(FMultiply(v[1], v[2]), FMultiply(v[0], v[3])),
		}
	})
}

// exp takes the steps of command vector.
func (k kernel) exp(value Code) Code {
	const ln2High = 0x1.63p-1
	x := k.Let(Vector, FMin(FMax(value, Floats(-88)), Floats(88)))
	rounded := k.Let(Vector, FAdd(FMultiply(x, Floats(math.Log2E)), rounder))
	power := k.Let(Vector, FSubtract(rounded, rounder))
	k.Set(x, FSubtract(FSubtract(x, FMultiply(power, Floats(ln2High))), FMultiply(power, Floats(math.Ln2-ln2High))))
	series := Floats(1.0 / 720)
	for _, factorial := range []float32{120, 24, 6, 2, 1, 1} {
		series = FAdd(FMultiply(series, x), Floats(1/factorial))
	}
	return FMultiply(series, ShiftLeft(Add(rounded, Words(127)), Int(23)))
}

func sigmoidGate(k kernel) {
	minusLinear, cubic := k.Let(Vector, FSubtract(Words(0), k.splat("linear"))), k.splat("cubic")
	k.each([]string{"x"}, func(v []Local) []Code {
		x := v[0]
		exponent := FMultiply(FSubtract(minusLinear, FMultiply(FMultiply(x, cubic), x)), x)
		return []Code{FDivide(x, FAdd(k.exp(exponent), Floats(1)))}
	})
}

// eachRun calls body with the address of each vector in the runs of x.
func (k kernel) eachRun(body func(address Local)) {
	x := k.argument["x"]
	k.Loop(k.argument["runs"], 1, func() {
		address := k.Let(Integer, x)
		k.Loop(Int(runWidth), Lanes, func() {
			body(address)
			k.Advance(Bytes, address)
		})
		k.Set(x, Plus(x, Times(k.argument["stride"], Int(4))))
	})
}

func maximum(k kernel) {
	largest := k.Let(Vector, Floats(float32(math.Inf(-1))))
	k.eachRun(func(address Local) { k.Set(largest, FMax(largest, Load(address, 0))) })
	k.Do(FirstFloat(k.Fold(FMax, largest)))
}

func exponentiate(k kernel) {
	shift, scale, sum := k.splat("shift"), k.splat("scale"), k.Let(Vector, Words(0))
	k.eachRun(func(address Local) {
		v := k.Let(Vector, k.exp(FMultiply(FAdd(Load(address, 0), shift), scale)))
		k.Do(Store(address, 0, v))
		k.Set(sum, FAdd(sum, v))
	})
	k.Do(FirstFloat(k.Fold(FAdd, sum)))
}
