package model

import "fmt"

// Latent describes latent attention, which a model lacks if Rank is 0. All heads share one
// key and one value, a vector of Rank numbers; the key also has the rotated ones. A matrix
// for each head takes its query into that space, and another brings its result out.
type Latent struct {
	Rank int
	// QueryRank is that of the product of two matrices that makes the queries, or 0 for one matrix.
	QueryRank int
	// KeyWidth, the rotated values included, and ValueWidth are a head's own.
	KeyWidth, ValueWidth int
}

func (l Latent) check(s *Spec) error {
	if l.Rank > 0 && (s.KVHeads != 1 || s.HeadWidth != l.Rank+s.Rope.Width || l.KeyWidth <= s.Rope.Width || l.ValueWidth < 1) || s.Architecture == "deepseek2" && l.Rank == 0 {
		return fmt.Errorf("latent attention in the older layout, with attn_kv_b, is %w: convert the checkpoint again", ErrUnsupported)
	}
	return nil
}

// deepSeek2 covers DeepSeek V2 and V3.
var deepSeek2 = architecture{
	name: "deepseek2",
	families: []family{
		{"deepseek_v2", []string{"DeepseekV2ForCausalLM", "DeepseekV2Model"}, readDeepSeekV2},
		{"deepseek_v3", []string{"DeepseekV3ForCausalLM", "DeepseekV3Model"}, readDeepSeekV3},
	},
	fixed:       Spec{Rope: Rope{Kind: RopeAdjacent}},
	partialRope: true,
	keys:        deepSeekKeys,
	tensors:     decoder{block: deepSeekBlock}.tensors,
}

func readDeepSeekV2(c *config, v *Conversion) {
	readDeepSeek(c, v, Spec{Vocabulary: 102400, FeedForward: 11008, Context: 2048, Experts: Experts{Count: 64, Used: 6, Shared: 2, FeedForward: 1407, Scale: 1}})
	c.requireText("scoring_func", "softmax")
	c.requireFlag("norm_topk_prob", false)
	c.requireText("topk_method", "greedy", "group_limited_greedy")
	if e := &v.Spec.Experts; c.text("topk_method", "") == "group_limited_greedy" {
		if e.Groups, e.GroupsUsed = c.size("n_group", 1), c.size("topk_group", 1); e.GroupsUsed < e.Groups {
			v.warnf("llama.cpp ranks groups of experts by their best two, not their best one, so it will send some tokens to other experts than the original and zq do")
		}
	}
}

func readDeepSeekV3(c *config, v *Conversion) {
	readDeepSeek(c, v, Spec{
		Vocabulary: 129280, Width: 7168, FeedForward: 18432, Layers: 61, Heads: 128, Context: 4096,
		Experts: Experts{Count: 256, Used: 8, Shared: 1, FeedForward: 2048, Scale: 2.5, DenseLayers: 3},
	})
	c.requireText("scoring_func", "sigmoid")
	e := &v.Spec.Experts
	e.Sigmoid, e.Normalized, e.Groups, e.GroupsUsed = true, c.flag("norm_topk_prob", true), c.size("n_group", 8), c.size("topk_group", 4)
}

func readDeepSeek(c *config, v *Conversion, defaults Spec) {
	s, d := &v.Spec, defaults.Experts
	readSizes(c, v, defaults)
	c.requireText("hidden_act", "silu", "swish")
	c.requireFlag("attention_bias", false)
	c.requireFlag("rope_interleave", true)
	s.HeadWidth = c.size("qk_rope_head_dim", 64)
	p := ropeSettings(c)
	readRope(c, p, v)
	if y := s.Rope.YaRN; y != nil {
		weight := p.positive("mscale_all_dim", 0)
		if y.ScoreGrowth, s.Rope.Gain = float32(0.1*weight), 0; y.ScoreGrowth == 0 || p.number("mscale", 0) != weight || p.has("attention_factor") {
			c.fail(fmt.Errorf("YaRN without equal mscale and mscale_all_dim is %w for this architecture, where llama.cpp would scale it otherwise", ErrUnsupported))
		}
	}
	s.Latent = Latent{
		Rank: c.size("kv_lora_rank", 512), QueryRank: c.nullableSize("q_lora_rank", 1536, 0),
		KeyWidth: c.size("qk_nope_head_dim", 128) + s.Rope.Width, ValueWidth: c.size("v_head_dim", 128),
	}
	s.KVHeads, s.HeadWidth = 1, s.Latent.Rank+s.Rope.Width
	s.Experts = Experts{
		Count: c.size("n_routed_experts", d.Count), Used: c.size("num_experts_per_tok", d.Used), Shared: c.size("n_shared_experts", d.Shared),
		FeedForward: c.size("moe_intermediate_size", d.FeedForward), DenseLayers: c.count("first_k_dense_replace", d.DenseLayers),
		Scale: float32(c.positive("routed_scaling_factor", float64(d.Scale))),
	}
	if c.size("moe_layer_freq", 1) != 1 {
		c.fail(fmt.Errorf("a moe_layer_freq other than 1 is %w", ErrUnsupported))
	}
}

func deepSeekKeys(s *Spec, k keys) {
	l, e := &s.Latent, &s.Experts
	k.count("attention.q_lora_rank", &l.QueryRank, 0)
	k.count("attention.kv_lora_rank", &l.Rank, 0)
	k.count("attention.key_length_mla", &l.KeyWidth, 0)
	k.count("attention.value_length_mla", &l.ValueWidth, 0)
	if y := s.Rope.YaRN; y != nil {
		k.amount("rope.scaling.yarn_log_multiplier", &y.ScoreGrowth, 0)
	}
	expertKeys(s, k)
	k.count("expert_shared_count", &e.Shared, 0)
	k.count("leading_dense_block_count", &e.DenseLayers, 0)
	k.amount("expert_weights_scale", &e.Scale, 1)
	k.flag("expert_weights_norm", &e.Normalized)
	const softmax, sigmoid = 1, 2
	gating := map[bool]int{false: softmax, true: sigmoid}[e.Sigmoid]
	k.count("expert_gating_func", &gating, softmax)
	e.Sigmoid = gating == sigmoid
	if k.has("expert_group_count", e.Groups > 0) {
		k.count("expert_group_count", &e.Groups, 0)
		k.count("expert_group_used_count", &e.GroupsUsed, 0)
	}
}

func deepSeekBlock(d decoder, s *Spec, l *layout, layer int, to, from string) {
	a, attention := s.Latent, from+"self_attn."
	if a.QueryRank == 0 {
		l.linear(to+"attn_q", attention+"q_proj", s.Width, s.Heads*a.KeyWidth, never)
	} else {
		l.linear(to+"attn_q_a", attention+"q_a_proj", s.Width, a.QueryRank, never)
		l.norm(to+"attn_q_a_norm", attention+"q_a_layernorm", a.QueryRank, never)
		l.linear(to+"attn_q_b", attention+"q_b_proj", a.QueryRank, s.Heads*a.KeyWidth, never)
	}
	l.linear(to+"attn_kv_a_mqa", attention+"kv_a_proj_with_mqa", s.Width, s.HeadWidth, never)
	l.norm(to+"attn_kv_a_norm", attention+"kv_a_layernorm", a.Rank, never)
	// transformers has each head's keys and then its values in one matrix. MLX has them apart, as GGUF does.
	plain := a.KeyWidth - s.Rope.Width
	keys := Form{Name: attention + "kv_b_proj.weight", Shape: []int{s.Heads * (plain + a.ValueWidth), a.Rank}, Period: plain + a.ValueWidth, Take: plain, Transposed: true}
	values := Form{Name: keys.Name, Shape: keys.Shape, Period: keys.Period, First: plain, Take: a.ValueWidth}
	l.module(Slot{Name: to + "attn_k_b", Shape: []int{plain, a.Rank, s.Heads}, Forms: []Form{keys}}, never, attention+"embed_q")
	l.module(Slot{Name: to + "attn_v_b", Shape: []int{a.Rank, a.ValueWidth, s.Heads}, Forms: []Form{values}}, never, attention+"unembed_out")
	l.linear(to+"attn_output", attention+"o_proj", s.Heads*a.ValueWidth, s.Width, never)
	l.norm(to+"ffn_norm", from+"post_attention_layernorm", s.Width, never)
	e := s.Experts
	if !e.In(layer) {
		d.feedForward(s, l, to+"ffn_%s", from+"mlp.", s.FeedForward)
		return
	}
	l.experts(s, to, from)
	bias := Form{Name: from + "mlp.gate.e_score_correction_bias", Shape: []int{e.Count}}
	l.slots = append(l.slots, Slot{Name: to + "exp_probs_b.bias", Shape: bias.Shape, Forms: []Form{bias}, Float32: true, optional: true})
	if e.Shared > 0 {
		d.feedForward(s, l, to+"ffn_%s_shexp", from+"mlp.shared_experts.", e.Shared*e.FeedForward)
	}
}
