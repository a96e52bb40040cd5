package model

import (
	"cmp"
	"fmt"
)

// llama also covers SmolLM2 and Mistral, which differ only in their defaults.
var llama = architecture{
	name: "llama",
	families: []family{
		{"llama", []string{"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 11008, Context: 2048})
		}},
		{"mistral", []string{"MistralForCausalLM", "MistralModel"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 14336, Context: 131072, KVHeads: 8})
			v.ignoreWindow(c.nullableSize("sliding_window", 4096, v.Spec.Context))
		}},
	},
	activation:  SiLU,
	rope:        RopeAdjacent,
	ropeFactors: true,
	prefix:      "model.",
	buffers:     rotaryBuffers,
	tensors:     decoder{inputBias: maybe, otherBias: maybe}.tensors,
}

var rotaryBuffers = []string{"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"}

// readDecoder reads the keys that Llama's descendants share. Where defaults has
// no KVHeads or HeadWidth, they follow from the other sizes.
func readDecoder(c *config, v *Conversion, defaults Spec) {
	s := &v.Spec
	s.Vocabulary = c.size("vocab_size", defaults.Vocabulary)
	s.Context = c.size("max_position_embeddings", defaults.Context)
	s.Layers = c.size("num_hidden_layers", 32)
	s.Width = c.size("hidden_size", 4096)
	s.FeedForward = c.size("intermediate_size", defaults.FeedForward)
	s.Heads = c.size("num_attention_heads", 32)
	s.KVHeads = c.nullableSize("num_key_value_heads", cmp.Or(defaults.KVHeads, s.Heads), s.Heads)
	s.HeadWidth = c.size("head_dim", cmp.Or(defaults.HeadWidth, s.Width/s.Heads))
	s.Epsilon = float32(c.positive("rms_norm_eps", 1e-6))
	v.Tied = c.flag("tie_word_embeddings", false)
	c.requireText("hidden_act", "silu", "swish")
	c.requireFlag("is_causal", true)
	c.requireFlag("use_bidirectional_attention", false)
	c.requireFlag("rope_interleaved", false)
	readRope(c, v)
}

// decoder is the tensor layout of Llama and its descendants.
type decoder struct {
	inputBias presence // of Q, K and V
	otherBias presence // of the attention output and the feed-forward matrices
	headNorms bool     // each head of Q and K is normalized
}

func (d decoder) tensors(s *Spec, l *layout) {
	// transformers rotates the two halves of a head. Where llama.cpp rotates
	// neighbours instead, the rows of Q and K are reordered to suit.
	interleave := 0
	if s.Rope.Kind == RopeAdjacent {
		interleave = s.HeadWidth
	}
	queries, keys := s.Heads*s.HeadWidth, s.KVHeads*s.HeadWidth

	l.linear("token_embd", "model.embed_tokens", s.Width, s.Vocabulary, never)
	for i := range s.Layers {
		to, from := fmt.Sprintf("blk.%d.", i), fmt.Sprintf("model.layers.%d.", i)
		l.norm(to+"attn_norm", from+"input_layernorm", s.Width, never)
		l.module(Slot{Name: to + "attn_q", Source: from + "self_attn.q_proj", Shape: []int{s.Width, queries}, Interleave: interleave}, d.inputBias)
		l.module(Slot{Name: to + "attn_k", Source: from + "self_attn.k_proj", Shape: []int{s.Width, keys}, Interleave: interleave}, d.inputBias)
		l.linear(to+"attn_v", from+"self_attn.v_proj", s.Width, keys, d.inputBias)
		if d.headNorms {
			l.norm(to+"attn_q_norm", from+"self_attn.q_norm", s.HeadWidth, never)
			l.norm(to+"attn_k_norm", from+"self_attn.k_norm", s.HeadWidth, never)
		}
		l.linear(to+"attn_output", from+"self_attn.o_proj", queries, s.Width, d.otherBias)
		l.norm(to+"ffn_norm", from+"post_attention_layernorm", s.Width, never)
		l.linear(to+"ffn_gate", from+"mlp.gate_proj", s.Width, s.FeedForward, d.otherBias)
		l.linear(to+"ffn_up", from+"mlp.up_proj", s.Width, s.FeedForward, d.otherBias)
		l.linear(to+"ffn_down", from+"mlp.down_proj", s.FeedForward, s.Width, d.otherBias)
	}
	l.norm("output_norm", "model.norm", s.Width, never)
	l.head(s)
}
