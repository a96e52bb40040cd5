package nn

import "github.com/zenlm/zq/internal/model/graph"

// Heads describes a layer's attention.
type Heads struct {
	graph.Attention
	// Rope is that of queries and keys. NoRope leaves it out, but keeps their rows in the order that it needs.
	Rope   graph.RoPE
	NoRope bool
	// QKNorm gives each head of the queries and keys an RMS norm.
	QKNorm bool
	// InputBias is for the queries, keys and values.
	InputBias, OutputBias Presence
	// Gated says that each head's query is followed by a gate on its output.
	Gated bool
}

// Attention is self-attention with the modules of Llama.
func Attention(b Scope, x Value, h Heads) Value { return OwnAttention(b.In("self_attn"), x, h) }

// OwnAttention is Attention in the scope of its own module.
func OwnAttention(b Scope, x Value, h Heads) Value {
	rotated := Matrix{Bias: h.InputBias}
	// transformers rotates the two halves of a head. Where llama.cpp rotates neighbours
	// instead, the rows of the queries and keys are reordered to suit.
	if h.Rope.Kind == graph.RopeAdjacent {
		rotated.Interleave = h.KeyWidth
	}
	var q, gate Value
	if h.Gated {
		both := b.Linear(x, "attn_q", "q_proj", 2*h.Heads*h.KeyWidth, rotated)
		q = Join(h.Heads, Part{Of: both, Width: h.KeyWidth})
		gate = Join(h.Heads, Part{Of: both, First: h.KeyWidth, Width: h.KeyWidth})
	} else {
		q = b.Linear(x, "attn_q", "q_proj", h.Heads*h.KeyWidth, rotated)
	}
	k := b.Linear(x, "attn_k", "k_proj", h.KVHeads*h.KeyWidth, rotated)
	v := b.Linear(x, "attn_v", "v_proj", h.KVHeads*h.ValueWidth, Matrix{Bias: h.InputBias})
	if h.QKNorm {
		norm := graph.Norm{Heads: h.Heads, Width: h.KeyWidth, Epsilon: b.model.Epsilon}
		q = b.Norm(q, "attn_q_norm", "q_norm|q_layernorm", norm)
		norm.Heads = h.KVHeads
		k = b.Norm(k, "attn_k_norm", "k_norm|k_layernorm", norm)
	}
	y := h.Attend(q, k, v)
	if h.Gated {
		y = y.Gate(gate)
	}
	return b.Linear(y, "attn_output", "o_proj|out_proj", x.Width(), Matrix{Bias: h.OutputBias})
}

// Widths returns the widths of the queries, the keys and the values.
func (h Heads) Widths() []int {
	return []int{h.Heads * h.KeyWidth, h.KVHeads * h.KeyWidth, h.KVHeads * h.ValueWidth}
}

// Attend rotates queries and keys, and attends. With the zero Value for v, a key begins with its value.
func (h Heads) Attend(q, k, v Value) Value {
	if !h.NoRope {
		q = q.Rotate(h.Rope, h.Heads)
		k = k.Rotate(h.Rope, h.KVHeads)
	}
	inputs := []Value{q, k}
	if v.node != nil {
		inputs = append(inputs, v)
	}
	return q.model.add(h.Attention, h.Heads*h.ValueWidth, inputs...)
}
