package nn

import (
	"math"

	"github.com/zenlm/zq/internal/model/graph"
)

// Compressed describes a layer of DeepSeek V4's attention.
type Compressed struct {
	graph.CompressedAttention
	// Rope turns the last values of each vector.
	Rope graph.Rope
	// The queries come from a product of two matrices, of QueryRank. So does the output, whose
	// first matrix takes each of Groups of heads to OutputRank values.
	QueryRank, Groups, OutputRank int
}

// CompressedAttention is that layer, in the scope of its own module.
func CompressedAttention(b Scope, x Value, c Compressed) Value {
	op := c.CompressedAttention
	op.Scale = float32(1 / math.Sqrt(float64(c.Width)))
	op.Sinks = b.bare("attn_sinks.weight", "attn_sink|sinks", c.Heads, false)
	reduced := b.Linear(x, "attn_q_a", "wq_a|q_a_proj", c.QueryRank, Matrix{})
	reduced = b.RMSNorm(reduced, "attn_q_a_norm", "q_norm|q_a_norm")
	queries := b.Linear(reduced, "attn_q_b", "wq_b|q_b_proj", c.Heads*c.Width, Matrix{}).Normalize(c.Heads)
	vectors := b.RMSNorm(b.Linear(x, "attn_kv", "wkv|kv_proj", c.Width, Matrix{}), "attn_kv_a_norm", "kv_norm|norm")
	inputs := []Value{queries.Rotate(c.rope(c.Width), c.Heads), vectors.Rotate(c.rope(c.Width), 1)}
	if c.Ratio > 0 {
		inputs = append(inputs, c.compress(b.In("compressor"), x, "attn_compressor", c.Width, Matrix{}))
	}
	if c.Indexer.Heads > 0 {
		inputs = append(inputs, c.index(b, x, reduced)...)
	}

	// The values were turned with the keys, so the result is turned back.
	back := c.rope(c.Width)
	back.Inverse = true
	y := b.model.add(op, c.Heads*c.Width, inputs...).Rotate(back, c.Heads)
	y = b.Linear(y, "attn_output_a", "wo_a|o_a_proj", c.OutputRank, Matrix{Heads: c.Groups, Flat: true})
	return b.Linear(y, "attn_output_b", "wo_b|o_b_proj", x.Width(), Matrix{})
}

func (c Compressed) rope(width int) graph.RoPE {
	return graph.RoPE{Rope: c.Rope, Offset: width - c.Rope.Width}
}

// compress makes a row of some width for each group of tokens. Groups that an indexer chooses among overlap.
func (c Compressed) compress(b Scope, x Value, name string, width int, m Matrix) Value {
	op := graph.Pool{Ratio: c.Ratio, Overlap: c.Indexer.Heads > 0}
	op.Bias = b.table(name+"_ape.weight", "ape|position_bias", op.Halves()*width, c.Ratio)
	values := b.Linear(x, name+"_kv", "wkv|kv_proj", op.Halves()*width, m)
	gates := b.Linear(x, name+"_gate", "wgate|gate_proj", op.Halves()*width, m)
	rope := c.rope(width)
	rope.Group = c.Ratio
	return b.RMSNorm(b.model.add(op, width, values, gates), name+"_norm", "norm|kv_norm").Rotate(rope, 1)
}

// index returns the indexer's keys, queries and weights. Their scales would change no choice, and are left out.
func (c Compressed) index(b Scope, x, reduced Value) []Value {
	own, chooses, i := b.In("indexer|compressor.indexer"), Matrix{Router: true}, c.Indexer
	keys := c.compress(b.In("indexer.compressor|compressor.indexer"), x, "indexer_compressor", i.Width, chooses)
	queries := own.Linear(reduced, "indexer.attn_q_b", "wq_b|q_b_proj", i.Heads*i.Width, chooses)
	weights := own.Linear(x, "indexer.proj", "weights_proj|scorer.weights_proj", i.Heads, chooses)
	return []Value{keys, queries.Rotate(c.rope(i.Width), i.Heads), weights}
}
