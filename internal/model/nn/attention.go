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
	// HasSinks gives each head an attention sink.
	HasSinks bool
	// Temperature needs a rope that turns whole heads.
	Temperature graph.Temperature
}

// Attention is self-attention with the modules of Llama.
func Attention(b Scope, x Value, h Heads) Value { return OwnAttention(b.In("self_attn"), x, h) }

// OwnAttention is Attention in the scope of its own module.
func OwnAttention(b Scope, x Value, h Heads) Value {
	q, k, v := h.project(b, x)
	var gate Value
	if h.Gated {
		both := q
		q = Join(h.Heads, Part{Of: both, Width: h.KeyWidth})
		gate = Join(h.Heads, Part{Of: both, First: h.KeyWidth, Width: h.KeyWidth})
	}
	if h.QKNorm {
		q = h.normalize(b, q, "q")
		k = h.normalize(b, k, "k")
	}
	if h.HasSinks {
		h.Sinks = b.bare("attn_sinks.weight", "sinks", h.Heads, false)
	}
	y := h.Attend(q, k, v)
	if h.Gated {
		y = y.Gate(gate)
	}
	return b.Linear(y, "attn_output", "o_proj|out_proj", x.Width(), Matrix{Bias: h.OutputBias})
}

// fusesQKV reports whether a file has a layer's three matrices in one. Conversion never makes such a file.
func fusesQKV(b Scope) bool { return b.Has("attn_qkv") && !b.Has("attn_q") }

// QKV returns the queries, keys and values, which have the given widths and modules. A file may have
// their matrices in one. interleave is as in Tensor, for the first two.
func QKV(b Scope, x Value, widths []int, modules [3]string, bias Presence, interleave int) (q, k, v Value) {
	if fusesQKV(b) {
		parts := b.FusedLinear(x, "attn_qkv", "", widths, Matrix{Bias: bias})
		return parts[0], parts[1], parts[2]
	}
	q = b.Linear(x, "attn_q", modules[0], widths[0], Matrix{Bias: bias, Interleave: interleave})
	k = b.Linear(x, "attn_k", modules[1], widths[1], Matrix{Bias: bias, Interleave: interleave})
	return q, k, b.Linear(x, "attn_v", modules[2], widths[2], Matrix{Bias: bias})
}

// project returns the queries, with their gates if they have any, the keys and the values.
func (h Heads) project(b Scope, x Value) (q, k, v Value) {
	widths := h.Widths()
	if h.Gated {
		widths[0] *= 2
	}
	interleave := 0
	// transformers rotates the two halves of a head. Where llama.cpp rotates neighbours
	// instead, the rows of the queries and keys are reordered to suit.
	if h.Rope.Kind == graph.RopeAdjacent {
		interleave = h.KeyWidth
	}
	return QKV(b, x, widths, [3]string{"q_proj", "k_proj", "v_proj"}, h.InputBias, interleave)
}

// normalize is the QK-norm of the part "q" or "k".
func (h Heads) normalize(b Scope, x Value, part string) Value {
	norm := graph.Norm{Heads: x.Width() / h.KeyWidth, Width: h.KeyWidth, Epsilon: b.model.Epsilon}
	return b.Norm(x, "attn_"+part+"_norm", part+"_norm|"+part+"_layernorm", norm)
}

// Widths returns the widths of the queries, the keys and the values.
func (h Heads) Widths() []int {
	return []int{h.Heads * h.KeyWidth, h.KVHeads * h.KeyWidth, h.KVHeads * h.ValueWidth}
}

// Attend rotates queries and keys, and attends. With the zero Value for v, a key begins with its value.
func (h Heads) Attend(q, k, v Value) Value {
	if !h.NoRope {
		ofQueries := h.Rope
		ofQueries.Temperature = h.Temperature
		q = q.Rotate(ofQueries, h.Heads)
		k = k.Rotate(h.Rope, h.KVHeads)
	}
	inputs := []Value{q, k}
	h.Latent = v.node == nil
	if !h.Latent {
		inputs = append(inputs, v)
	}
	return q.model.add(h.Attention, h.Heads*h.ValueWidth, inputs...)
}
