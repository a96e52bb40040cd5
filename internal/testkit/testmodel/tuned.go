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

// Fragile is a model so sure of its tokens that 2 bits a weight damage it badly. It ends its answers.
var Fragile = Options{Width: 256, Layers: 1, Context: 128, Edit: func(tensors map[string]*Tensor) {
	for i := range 256 {
		tensors["model.norm.weight"].Values[i] *= 20
		tensors["lm_head.weight"].Values[TurnEnd*256+i] *= 4
	}
}}
