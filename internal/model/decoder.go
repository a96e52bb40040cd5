package model

import (
	"cmp"
	"fmt"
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

// decoder is the tensor layout of Llama and its descendants.
type decoder struct {
	inputBias presence // of Q, K and V
	otherBias presence // of the attention output and the feed-forward matrices
	headNorms bool     // each head of Q and K is normalized
	// block, if not nil, adds a block's tensors in place of the usual ones.
	block func(d decoder, s *Spec, l *layout, layer int, to, from string)
}

func (d decoder) tensors(s *Spec, l *layout) {
	l.linear("token_embd", "model.embed_tokens", s.Width, s.Vocabulary, never)
	for i := range s.Layers {
		to, from := blockNames(i, "model.layers")
		l.norm(to+"attn_norm", from+"input_layernorm", s.Width, never)
		if d.block != nil {
			d.block(d, s, l, i, to, from)
			continue
		}
		d.attention(s, l, to, from+"self_attn.")
		l.norm(to+"ffn_norm", from+"post_attention_layernorm", s.Width, never)
		if s.Experts.In(i) {
			l.experts(s, to, from)
		} else {
			d.feedForward(s, l, to+"ffn_%s", from+"mlp.", s.FeedForward)
		}
	}
	l.norm("output_norm", "model.norm", s.Width, never)
	l.head(s)
}

func (d decoder) attention(s *Spec, l *layout, to, from string) {
	// transformers rotates the two halves of a head. Where llama.cpp rotates
	// neighbours instead, the rows of Q and K are reordered to suit.
	interleave := 0
	if s.Rope.Kind == RopeAdjacent {
		interleave = s.HeadWidth
	}
	queries, keys := s.Heads*s.HeadWidth, s.KVHeads*s.HeadWidth
	l.module(Slot{Name: to + "attn_q", Shape: []int{s.Width, queries}, Interleave: interleave}, d.inputBias, from+"q_proj")
	l.module(Slot{Name: to + "attn_k", Shape: []int{s.Width, keys}, Interleave: interleave}, d.inputBias, from+"k_proj")
	l.linear(to+"attn_v", from+"v_proj", s.Width, keys, d.inputBias)
	if d.headNorms {
		l.norm(to+"attn_q_norm", from+"q_norm", s.HeadWidth, never)
		l.norm(to+"attn_k_norm", from+"k_norm", s.HeadWidth, never)
	}
	l.linear(to+"attn_output", from+"o_proj", queries, s.Width, d.otherBias)
}

// feedForward adds a gated network, whose names in GGUF have their part in place of the %s in to.
func (d decoder) feedForward(s *Spec, l *layout, to, from string, width int) {
	l.linear(fmt.Sprintf(to, "gate"), from+"gate_proj", s.Width, width, d.otherBias)
	l.linear(fmt.Sprintf(to, "up"), from+"up_proj", s.Width, width, d.otherBias)
	l.linear(fmt.Sprintf(to, "down"), from+"down_proj", width, s.Width, d.otherBias)
}
