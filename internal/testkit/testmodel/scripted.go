package testmodel

import (
	"slices"
	"testing"
)

// Scripted writes a model that follows each phrase of a script with the next, and the last
// with the end of its turn. A phrase of one byte is that byte's token; no phrase may come twice.
func Scripted(t testing.TB, template string, scripts ...[]string) (dir string) {
	t.Helper()
	const width = 128
	o := Options{Width: width, Layers: 1, Template: template, Context: 4096}
	o.Phrases = slices.DeleteFunc(slices.Concat(scripts...), func(phrase string) bool { return len(phrase) == 1 })
	id := func(phrase string) int {
		if len(phrase) == 1 {
			return int(phrase[0])
		}
		return Tokens + slices.Index(o.Phrases, phrase)
	}
	o.Edit = func(tensors map[string]*Tensor) {
		embedding, head := tensors["model.embed_tokens.weight"].Values, tensors["lm_head.weight"].Values
		for _, script := range scripts {
			for i, phrase := range script {
				next := TurnEnd
				if i+1 < len(script) {
					next = id(script[i+1])
				}
				for column := range width {
					head[next*width+column] += 4 * embedding[id(phrase)*width+column]
				}
			}
		}
		for i := range embedding { // so that it outweighs what the block adds
			embedding[i] *= 500
		}
	}
	return Write(t, o)
}
