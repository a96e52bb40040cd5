package nn

import (
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
)

// HyperConnections describes how sublayers read and write several residual streams.
type HyperConnections struct {
	Iterations int
	Epsilon    float32
}

// Spread makes each stream a copy of x.
func (HyperConnections) Spread(x Value) Value {
	return Join(1, slices.Repeat([]Part{{Of: x, Width: x.Width()}}, graph.Streams)...)
}

// Around takes the streams h through a sublayer, which is the part "attn" or "ffn" of a block.
func (c HyperConnections) Around(b Scope, h Value, part string, sublayer func(x Value) Value) Value {
	stored := func(role string) string { return "hc_" + part + "_" + role + "|" + part + "_hc." + role }
	weights := c.weights(b, h, "hc_"+part, stored, graph.AllWeights, 3)
	return b.model.add(graph.Expand{}, h.Width(), h, sublayer(collapse(h, weights)), weights)
}

// Merge makes one stream of them all, for the head. In an MTP head's file too its tensors belong to no block.
func (c HyperConnections) Merge(b Scope, h Value) Value {
	b.prefix = ""
	stored := func(role string) string { return "hc_head_" + role + "|hc_head.hc_" + role }
	return collapse(h, c.weights(b, h, "output_hc", stored, graph.Streams, 1))
}

func collapse(h, weights Value) Value {
	return h.model.add(graph.Collapse{}, h.Width()/graph.Streams, h, weights)
}

func (c HyperConnections) weights(b Scope, h Value, name string, stored func(string) string, count, parts int) Value {
	matrix := graph.Linear{Rows: count, Columns: h.Width(), Router: true}
	matrix.Weight = b.table(name+"_fn.weight", stored("fn"), h.Width(), count)
	op := graph.StreamWeights{Iterations: c.Iterations, Epsilon: c.Epsilon}
	op.Bias = b.bare(name+"_base.weight", stored("base"), count, false)
	op.Scale = b.bare(name+"_scale.weight", stored("scale"), parts, false)
	return b.model.add(op, count, b.model.add(matrix, count, h.Normalize(1)))
}
