package main

import (
	"math"

	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
)

func sumAndDifference(k *Kernel, x, y, spare V) {
	k.Move(spare, x)
	k.Do(FADD, x, spare, y)
	k.Do(FSUB, y, spare, y)
}

func butterfly(k *Kernel) {
	spare := k.Vector()
	each(k, 2, []string{"x", "y"}, func(v []V, _ int) { sumAndDifference(k, v[0], v[1], spare) })
}

func hadamard(k *Kernel) {
	plus, minus := math.Float32bits(1), math.Float32bits(-1)
	odd, high := k.Words(plus, minus, plus, minus), k.Words(plus, plus, minus, minus)
	x, values, spare := k.Integer("x"), k.Vectors(width/Lanes), k.Vector()
	k.Loop(k.Integer("n"), width, func() {
		for i, v := range values {
			k.Load(v, Bytes, x, i*Bytes)
			k.Do(REV64, spare, v)
			k.Do(FMLA, spare, v, odd)
			k.Do(EXT8, v, spare, spare)
			k.Do(FMLA, v, spare, high)
		}
		for _, pair := range [][2]int{{0, 1}, {2, 3}, {0, 2}, {1, 3}} {
			sumAndDifference(k, values[pair[0]], values[pair[1]], spare)
		}
		for i, v := range values {
			k.Store(v, Bytes, x, i*Bytes)
		}
		k.Advance(4*width, x)
	})
}
