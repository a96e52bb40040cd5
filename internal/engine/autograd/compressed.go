package autograd

import (
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

func (t *Tape) throughPool(n *graph.Node) {
	values, logits, g := n.Inputs[0], n.Inputs[1], t.take(n)
	s := recurrent.Span{Node: n, Bias: t.pass.Weights.Of(n).Vectors[0], Tokens: t.tokens}
	s.Inputs[0], s.Inputs[1] = t.Value(values), t.Value(logits)
	atValues, atLogits := t.bufferFor(values), t.bufferFor(logits)
	recurrent.PoolGradient(t.Pool, s, atValues, atLogits, g)
	t.release(g)
	t.accumulate(values, atValues)
	t.accumulate(logits, atLogits)
}

// throughCompressed takes it as attention whose keys are the compressed rows, and then the tokens' vectors.
// Which rows the indexer chooses has no gradient.
func (t *Tape) throughCompressed(n *graph.Node, op graph.CompressedAttention) {
	queries, vectors, width := n.Inputs[graph.AttendedQueries], n.Inputs[graph.AttendedVectors], op.Width
	a := attention{queries: t.Value(queries), out: t.Value(n), atOut: t.take(n), valueStride: width}
	a.HeadShape = graph.HeadShape{Heads: op.Heads, KVHeads: 1, KeyWidth: width, ValueWidth: width}
	a.Scale, a.Window, a.sinks = op.Scale, op.Window, t.pass.Weights.Of(n).Vectors[0]
	lastOf := func(row int) int { return (row+1)*op.Ratio - 1 }
	if op.Ratio > 0 {
		a.rows = t.tokens / op.Ratio
	}
	a.seesRow = func(token, row int) bool {
		_, chosen := slices.BinarySearch(t.Chosen(token), int32(row))
		return chosen || t.Chosen(token) == nil && lastOf(row) <= token
	}
	count := a.rows + t.tokens
	a.keys = t.buffer(count * width)
	for row := range a.rows {
		copy(a.keys[row*width:], t.rowOf(n.Inputs[graph.AttendedRows], lastOf(row)))
	}
	copy(a.keys[a.rows*width:], t.Value(vectors))
	a.values, a.atQueries = a.keys, t.bufferFor(queries)
	a.atKeys, a.atValues = t.buffer(count*queries.Width), t.buffer(count*queries.Width)
	t.Pool.Run(op.Heads, func(thread, head int) { t.throughHead(&a, thread, head) })

	atVectors, atRows := t.soFar(vectors), []float32(nil)
	if op.Ratio > 0 {
		atRows = t.soFar(n.Inputs[graph.AttendedRows])
	}
	t.Pool.Run(count, func(_, key int) {
		var sum []float32
		if key < a.rows {
			sum = atRows[lastOf(key)*width:][:width]
		} else {
			sum = atVectors[(key-a.rows)*width:][:width]
		}
		for head := key * op.Heads; head < (key+1)*op.Heads; head++ {
			simd.Add(sum, a.atKeys[head*width:])
			simd.Add(sum, a.atValues[head*width:])
		}
	})
	t.accumulate(queries, a.atQueries)
	for _, buffer := range [][]float32{a.atOut, a.keys, a.atKeys, a.atValues} {
		t.release(buffer)
	}
}
