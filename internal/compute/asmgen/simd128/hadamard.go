package main

import (
	"encoding/binary"
	"math"

	. "github.com/zenlm/zq/internal/compute/asmgen/wasm"
)

func butterfly(k kernel) {
	k.each([]string{"x", "y"}, func(v []Local) []Code { return []Code{FAdd(v[0], v[1]), FSubtract(v[0], v[1])} })
}

func hadamard(k kernel) {
	const width = 16
	x := k.argument["x"]
	k.Loop(k.argument["n"], width, func() {
		var values []Local
		for i := range width / Lanes {
			v := k.Let(Vector, Load(x, i*Bytes))
			for _, stride := range []int{1, 2} {
				k.Set(v, FAdd(Exchange(v, stride), FMultiply(v, signs(stride))))
			}
			values = append(values, v)
		}
		for _, pair := range [][2]int{{0, 1}, {2, 3}, {0, 2}, {1, 3}} {
			a, b := values[pair[0]], values[pair[1]]
			values[pair[0]], values[pair[1]] = k.Let(Vector, FAdd(a, b)), k.Let(Vector, FSubtract(a, b))
		}
		for i, v := range values {
			k.Do(Store(x, i*Bytes, v))
		}
		k.Advance(4*width, x)
	})
}

// signs is -1 in the lanes whose number has the bit of stride, and else 1.
func signs(stride int) Code {
	var bytes []byte
	for lane := range Lanes {
		bytes = binary.LittleEndian.AppendUint32(bytes, math.Float32bits(float32(1-lane/stride%2*2)))
	}
	return Table(bytes)
}
