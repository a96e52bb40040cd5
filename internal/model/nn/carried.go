package nn

import (
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/model/graph"
)

// PerLayerEmbedding is the table with each token's input to every layer.
const PerLayerEmbedding = "per_layer_token_embd.weight"

// slot is a range of the floats that a token carries beside the stream.
type slot struct{ first, width int }

// keep returns the stream h, which now also carries x.
func (m *Model) keep(h, x Value) (Value, slot) {
	kept := slot{m.graph.Carried, x.Width()}
	m.graph.Carried += kept.width
	return m.add(graph.Keep{First: kept.first}, h.Width(), h, x), kept
}

func (m *Model) recall(s slot) Value { return m.add(graph.Recall{First: s.first}, s.width) }

// PerLayerInputs are Gemma 4's per-layer embeddings (PLE).
type PerLayerInputs struct{ firstLayer slot }

// EmbedPerLayer makes each layer's input, of some width, from a table and from the embedding h, which it returns.
func (m *Model) EmbedPerLayer(h Value, module string, width int) (Value, PerLayerInputs) {
	b, all := m.In(module), m.Layers*width
	b.module(Tensor{Name: "per_layer_token_embd", Shape: []int{all, m.Vocabulary}}, "embed_tokens_per_layer", NoBias)
	rows := m.add(graph.Embed{Table: PerLayerEmbedding}, all).Scale(float32(math.Sqrt(float64(width))))
	x := b.Linear(h, "per_layer_model_proj", "per_layer_model_projection", all, Matrix{})
	x = b.Norm(x.Scale(float32(1/math.Sqrt(float64(m.Width)))), "per_layer_proj_norm", "per_layer_projection_norm",
		graph.Norm{Heads: m.Layers, Width: width, Epsilon: m.Epsilon})
	h, kept := m.keep(h, x.Add(rows).Scale(1/math.Sqrt2))
	return h, PerLayerInputs{slot{kept.first, width}}
}

// Branch returns what a layer's input adds to the stream h.
func (p PerLayerInputs) Branch(b Scope, h Value) Value {
	own := p.firstLayer
	own.first += b.Index * own.width
	gate := b.Linear(h, "inp_gate", "per_layer_input_gate", own.width, Matrix{}).Activate(graph.GELU)
	x := b.Linear(gate.Mul(b.model.recall(own)), "proj", "per_layer_projection", h.Width(), Matrix{})
	return b.RMSNorm(x, "post_norm", "post_per_layer_input_norm")
}

// ExpertTable ends the name of a layer's table of each token's experts.
const ExpertTable = "ffn_gate_tid2eid.weight"

// FixedExperts are those that a table gives each token in one layer. The zero value leaves the choice to the scores.
type FixedExperts struct{ slot slot }

// EmbedExperts looks up the experts of some first layers. It returns the embedding h, which now carries them.
func (m *Model) EmbedExperts(h Value, layers int, r graph.Router) (Value, []FixedExperts) {
	fixed := make([]FixedExperts, layers)
	for layer := range fixed {
		op := graph.Embed{Table: fmt.Sprintf("blk.%d.%s", layer, ExpertTable), Experts: r.Count}
		h, fixed[layer].slot = m.keep(h, m.add(op, r.Used))
	}
	return h, fixed
}

// chosen declares the layer's table, in the scope of its router.
func (f FixedExperts) chosen(b Scope) Value {
	shape := []int{f.slot.width, b.model.Vocabulary}
	forms := b.forms(Form{Name: "tid2eid", Shape: reversed(shape)})
	b.model.declare(Tensor{Name: b.prefix + ExpertTable, Shape: shape, Forms: forms, NoAdapters: true})
	return b.model.recall(f.slot)
}

// KV is a layer's keys, after RoPE, and its values.
type KV struct{ keys, values Value }

// SharedKV is a KV for later layers.
type SharedKV struct {
	layer        int
	keys, values slot
}

// Share returns the stream h, which now also carries a layer's keys and values.
func (kv KV) Share(b Scope, h Value) (Value, SharedKV) {
	shared := SharedKV{layer: b.Index}
	h, shared.keys = b.model.keep(h, kv.keys)
	h, shared.values = b.model.keep(h, kv.values)
	return h, shared
}

// NormedAttention has a QK-norm, and a norm without weights on the values. With keyIsValue, or in a file
// without attn_v, one matrix makes both keys and values.
func NormedAttention(b Scope, x Value, h Heads, keyIsValue bool) (Value, KV) {
	var q, k, v Value
	if fusesQKV(b) || !keyIsValue && b.Has("attn_v") {
		q, k, v = h.project(b, x)
	} else {
		q = b.Linear(x, "attn_q", "q_proj", h.Heads*h.KeyWidth, Matrix{})
		k = b.Linear(x, "attn_k", "k_proj", h.KVHeads*h.KeyWidth, Matrix{})
		v = k
	}
	q = h.normalize(b, q, "q").Rotate(h.Rope, h.Heads)
	k = h.normalize(b, k, "k").Rotate(h.Rope, h.KVHeads)
	v = v.Normalize(h.KVHeads)
	h.NoRope = true
	return b.Linear(h.Attend(q, k, v), "attn_output", "o_proj", x.Width(), Matrix{}), KV{k, v}
}

// Attention is NormedAttention for a layer that has only its queries.
func (kv SharedKV) Attention(b Scope, x Value, h Heads) Value {
	var q Value
	if widths := h.Widths(); fusesQKV(b) {
		all := b.Linear(x, "attn_qkv", "", widths[0]+widths[1]+widths[2], Matrix{})
		q = Join(1, Part{Of: all, Width: widths[0]})
	} else {
		q = b.Linear(x, "attn_q", "q_proj", widths[0], Matrix{})
		b.Unused("attn_k", "k_proj", x.Width(), widths[1])
		b.Unused("attn_v", "v_proj", x.Width(), widths[2])
	}
	b.Unused("attn_k_norm", "k_norm", h.KeyWidth)
	q = h.normalize(b, q, "q").Rotate(h.Rope, h.Heads)
	h.NoRope, h.Shared, h.Source = true, true, kv.layer
	y := h.Attend(q, b.model.recall(kv.keys), b.model.recall(kv.values))
	return b.Linear(y, "attn_output", "o_proj", x.Width(), Matrix{})
}
