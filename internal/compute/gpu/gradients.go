package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Gradients is attention over one chunk, and the gradients in it. Queries and the results are
// [tokens][query heads][KeyWidth]: each query head has its own share of a key's and a value's.
type Gradients struct {
	Cache
	Queries, Keys, Values, Out, AtOut []float32
	AtQueries, AtKeys, AtValues       []float32
	Scale                             float32
	Window                            int
	Bidirectional                     bool
}

// Differentiate is the backward pass of attention. It fills AtQueries, AtKeys and AtValues.
func (q *Queue) Differentiate(g Gradients) {
	size, heads := len(g.Queries), g.Heads*g.Group
	tokens := size / (heads * g.KeyWidth)
	next := q.Grow(&q.hostInputs, size+2*len(g.Keys)+2*len(g.Out))
	results := q.Grow(&q.hostOutputs, 3*size+2*tokens*heads)
	put := func(values []float32) cuda.Address {
		Upload(q, next, values)
		defer func() { next = next.Plus(len(values)) }()
		return next.at
	}
	a := struct {
		queries, keys, values, out, atOut, atQueries, atKeys, atValues, rows cuda.Address
		tokens, heads, group, keyWidth, valueWidth, window, whole            int32
		scale                                                                float32
	}{
		put(g.Queries), put(g.Keys), put(g.Values), put(g.Out), put(g.AtOut),
		results.at, results.Plus(size).at, results.Plus(2 * size).at, results.Plus(3 * size).at,
		int32(tokens), int32(g.Heads), int32(g.Group), int32(g.KeyWidth), int32(g.ValueWidth),
		int32(g.Window), flag(g.Bidirectional), g.Scale,
	}
	launch(q, kernel{"gradients", "query_gradients"}, grid(tokens, heads, 1, lanes, 0), a)
	launch(q, kernel{"gradients", "key_gradients"}, grid(tokens, heads, 1, lanes, 0), a)
	for i, result := range [][]float32{g.AtQueries, g.AtKeys, g.AtValues} {
		Download(q, result, results.Plus(i*size))
	}
}
