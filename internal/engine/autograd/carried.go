package autograd

import (
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// atCarried returns the gradient so far at a token's carried floats, from one of them on.
func (t *Tape) atCarried(token, first int) []float32 {
	return t.pass.AtCarried[token*(len(t.pass.AtCarried)/t.tokens)+first:]
}

// throughKeep comes after every Recall of its floats, since those lie in later blocks.
func (t *Tape) throughKeep(n *graph.Node, op graph.Keep) {
	kept := n.Inputs[1]
	t.eachRow(t.soFar(kept), kept.Width, func(_ int, g []float32, token int) {
		simd.Add(g, t.atCarried(token, op.First))
	})
	t.accumulate(n.Inputs[0], t.take(n))
}

func (t *Tape) throughRecall(n *graph.Node, op graph.Recall) {
	all := t.take(n)
	t.eachRow(all, n.Width, func(_ int, g []float32, token int) { simd.Add(t.atCarried(token, op.First)[:n.Width], g) })
	t.release(all)
}
