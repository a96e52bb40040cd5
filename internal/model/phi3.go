package model

import "fmt"

// phi3 is Llama with fused matrices. It covers Phi-3, Phi-3.5 and Phi-4.
var phi3 = architecture{
	name: "phi3",
	families: []family{
		{"phi3", []string{"Phi3ForCausalLM", "Phi3Model"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32064, Width: 3072, FeedForward: 8192, Context: 4096, Epsilon: 1e-5})
			s := &v.Spec
			if s.Heads*s.HeadWidth != s.Width {
				c.fail(fmt.Errorf("%d heads of %d in a width of %d are %w: llama.cpp loads no such Phi-3", s.Heads, s.HeadWidth, s.Width, ErrUnsupported))
			}
			v.setWindow(c.size("sliding_window", s.Context), nil)
		}},
	},
	fixed:        Spec{Rope: Rope{Kind: RopeHalves}},
	factors:      []string{ShortRopeFactors, LongRopeFactors},
	partialRope:  true,
	mayUseWindow: true,
	keys: func(s *Spec, k keys) {
		if s.Rope.YaRN == nil && k.has(keyOriginalContext, s.Rope.ShortContext > 0) {
			k.count(keyOriginalContext, &s.Rope.ShortContext, 0)
		}
		k.count(keyWindow, new(0), 0) // older builds of llama.cpp want it, and none heeds it
	},
	tensors: decoder{block: func(_ decoder, s *Spec, l *layout, _ int, to, from string) {
		l.linear(to+"attn_qkv", from+"self_attn.qkv_proj", s.Width, (s.Heads+2*s.KVHeads)*s.HeadWidth, never)
		l.linear(to+"attn_output", from+"self_attn.o_proj", s.Heads*s.HeadWidth, s.Width, never)
		l.norm(to+"ffn_norm", from+"post_attention_layernorm", s.Width, never)
		l.linear(to+"ffn_up", from+"mlp.gate_up_proj", s.Width, 2*s.FeedForward, never)
		l.linear(to+"ffn_down", from+"mlp.down_proj", s.FeedForward, s.Width, never)
	}}.tensors,
}
