package arch

import (
	"cmp"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// readSizes reads the keys that Llama's descendants share. Where defaults has no KVHeads
// or HeadWidth, they follow from the other sizes; its other zeros stand for Llama's values.
func readSizes(c *config, v *Conversion, defaults Spec) {
	s := &v.Spec
	s.Vocabulary = c.size("vocab_size", defaults.Vocabulary)
	s.Context = c.size("max_position_embeddings", defaults.Context)
	s.Layers = c.size("num_hidden_layers", cmp.Or(defaults.Layers, 32))
	s.Width = c.size("hidden_size", cmp.Or(defaults.Width, 4096))
	s.FeedForward = c.size("intermediate_size", defaults.FeedForward)
	s.Heads = c.size("num_attention_heads", cmp.Or(defaults.Heads, 32))
	s.KVHeads = c.nullableSize("num_key_value_heads", cmp.Or(defaults.KVHeads, s.Heads), s.Heads)
	s.HeadWidth = c.size("head_dim", cmp.Or(defaults.HeadWidth, s.Width/s.Heads))
	s.Epsilon = float32(c.positive("rms_norm_eps", float64(cmp.Or(defaults.Epsilon, 1e-6))))
	v.Tied = c.flag("tie_word_embeddings", v.Tied)
	c.requireFlag("is_causal", true)
	c.requireFlag("use_bidirectional_attention", false)
	c.requireFlag("rope_interleaved", false)
}

// readDecoder is readSizes for a model with SiLU and one rope.
func readDecoder(c *config, v *Conversion, defaults Spec) {
	readSizes(c, v, defaults)
	c.requireText("hidden_act", "silu", "swish")
	readRope(c, ropeSettings(c), v)
}

// heads returns a layer's attention, as the keys that all decoders share describe it.
func (s *Spec) heads(m *nn.Model, layer int) nn.Heads {
	h := nn.Heads{Rope: graph.RoPE{Rope: s.Rope}}
	h.HeadShape = graph.HeadShape{
		Heads: s.Heads, KVHeads: s.KVHeads, KeyWidth: s.HeadWidth, ValueWidth: cmp.Or(s.valueWidth, s.HeadWidth),
	}
	h.Scale = s.scoreScale(s.HeadWidth)
	h.Bidirectional = s.Encoder
	if s.Window.Slides(layer) {
		h.Window = s.Window.Size
	}
	for _, name := range s.factors {
		if name == longRopeFactors {
			h.Rope.LongFactors = m.Computed(name, s.Rope.Width/2)
		} else {
			h.Rope.Factors = m.Computed(name, s.Rope.Width/2)
		}
	}
	return h
}

// decoder is the forward pass of Llama, and of the descendants that only add biases, QK-norm or experts.
type decoder struct {
	inputBias nn.Presence // of the queries, keys and values
	otherBias nn.Presence // of attention's output and the feed-forward matrices
	qkNorm    bool
	// adjust, if not nil, changes each layer's attention.
	adjust func(h *nn.Heads)
}

func (d decoder) build(m *nn.Model, s *Spec) {
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.InputBias, heads.OutputBias, heads.QKNorm = d.inputBias, d.otherBias, d.qkNorm
		if d.adjust != nil {
			d.adjust(&heads)
		}
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		h = h.Add(nn.Attention(b, x, heads))
		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		if s.Experts.In(b.Index) {
			h = h.Add(nn.MoE(b.In("mlp|block_sparse_moe"), x, s.Experts.routed()))
		} else {
			h = h.Add(nn.GLU(b.In("mlp"), x, nn.FeedForward{Width: s.FeedForward, Bias: d.otherBias}))
		}
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}
