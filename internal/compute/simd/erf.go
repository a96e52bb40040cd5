package simd

import (
	"math"
	"sync"
)

// The normal distribution function is tabled to erfReach, beyond which it is 0 or 1 in float32.
const (
	erfReach   = 6
	erfPerUnit = 256
)

var normalTable = sync.OnceValue(func() (table *[2*erfReach*erfPerUnit + 2]float32) {
	table = new([2*erfReach*erfPerUnit + 2]float32)
	for i := range table {
		table[i] = float32(math.Erfc((erfReach-float64(i)/erfPerUnit)/math.Sqrt2) / 2)
	}
	return table
})

// ExactGELU sets each x to x × Φ(x), with Φ right to 1e-6. All levels share this code.
func ExactGELU(x []float32) {
	table := normalTable()
	for i, v := range x {
		switch {
		case v <= -erfReach:
			x[i] = 0
		case v < erfReach:
			place := (v + erfReach) * erfPerUnit
			index := int(place)
			x[i] = v * (table[index] + float32((table[index+1]-table[index])*(place-float32(index))))
		}
	}
}
