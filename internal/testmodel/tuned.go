package testmodel

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// Tuned writes a fine-tune of the model of some options: each value is moved by about a tenth of
// its tensor's magnitude. Its embedding and head have rows for the phrases that it adds.
func Tuned(t testing.TB, base Options, seed uint64, phrases ...string) (dir string) {
	t.Helper()
	original, o := Weights(base), base
	o.Phrases = slices.Concat(base.Phrases, phrases)
	o.Edit = func(tensors map[string]*Tensor) {
		random := rand.New(rand.NewPCG(seed, 9))
		for _, name := range slices.Sorted(maps.Keys(tensors)) {
			var sum float32
			values := original[name].Values
			for _, v := range values {
				sum += max(v, -v)
			}
			for i, v := range values {
				tensors[name].Values[i] = v + float32(random.NormFloat64())*sum/float32(10*len(values))
			}
		}
	}
	return Write(t, o)
}
