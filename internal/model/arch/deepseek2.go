package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// deepSeek2 covers DeepSeek V2 and V3.
var deepSeek2 = architecture{
	name: "deepseek2",
	families: []family{
		{"deepseek_v2", []string{"DeepseekV2ForCausalLM", "DeepseekV2Model"}, readDeepSeekV2},
		{"deepseek_v3", []string{"DeepseekV3ForCausalLM", "DeepseekV3Model"}, readDeepSeekV3},
	},
	fixed:         Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}},
	partialRope:   true,
	hasDraftLayer: true,
	keys:          deepSeekKeys,
	check:         checkLatent,
	build:         buildDeepSeek,
}

// latent describes multi-head latent attention. All heads share one key and one value, a vector of
// rank numbers; the key also has the rotated ones. A matrix for each head takes its query into that
// space, and another brings its result out.
type latent struct {
	rank int
	// queryRank is that of the product of two matrices that makes the queries, or 0 for one matrix.
	queryRank int
	// keyWidth, the rotated values included, and valueWidth are a head's own.
	keyWidth, valueWidth int
}

func checkLatent(s *Spec) error {
	l := own[latent](s)
	shared := l.rank > 0 && s.KVHeads == 1 && s.HeadWidth == l.rank+s.Rope.Width
	if !shared || l.keyWidth <= s.Rope.Width || l.valueWidth < 1 {
		return fmt.Errorf("latent attention in the older layout, with attn_kv_b, is %w: convert the checkpoint again",
			ErrUnsupported)
	}
	return nil
}

func readDeepSeekV2(c *config, v *Conversion) {
	readDeepSeek(c, v, Spec{
		Vocabulary: 102400, FeedForward: 11008, Context: 2048,
		Experts: Experts{Router: graph.Router{Count: 64, Used: 6, Scale: 1}, Shared: 2, FeedForward: 1407},
	})
	c.requireText("scoring_func", "softmax")
	c.requireFlag("norm_topk_prob", false)
	c.requireText("topk_method", "greedy", "group_limited_greedy")
	if c.text("topk_method", "") != "group_limited_greedy" {
		return
	}
	e := &v.Spec.Experts
	e.Groups, e.GroupsUsed = c.size("n_group", 1), c.size("topk_group", 1)
	if e.GroupsUsed < e.Groups {
		v.warnf("llama.cpp ranks groups of experts by their best two, not their best one, " +
			"so it will send some tokens to other experts than the original and zq do")
	}
}

func readDeepSeekV3(c *config, v *Conversion) {
	readDeepSeek(c, v, Spec{
		Vocabulary: 129280, Width: 7168, FeedForward: 18432, Layers: 61, Heads: 128, Context: 4096,
		Experts: Experts{
			Router: graph.Router{Count: 256, Used: 8, Scale: 2.5}, Shared: 1, FeedForward: 2048, DenseLayers: 3,
		},
	})
	c.requireText("scoring_func", "sigmoid")
	e := &v.Spec.Experts
	e.Sigmoid, e.Normalized = true, c.flag("norm_topk_prob", true)
	e.Groups, e.GroupsUsed = c.size("n_group", 8), c.size("topk_group", 4)
}

func readDeepSeek(c *config, v *Conversion, defaults Spec) {
	s := &v.Spec
	readSizes(c, v, defaults)
	c.requireText("hidden_act", "silu", "swish")
	c.requireFlag("attention_bias", false)
	c.requireFlag("rope_interleave", true)
	s.HeadWidth = c.size("qk_rope_head_dim", 64)
	p := ropeSettings(c)
	readRope(c, p, v)
	if y := s.Rope.YaRN; y != nil {
		weight := p.positive("mscale_all_dim", 0)
		y.ScoreGrowth, s.Rope.Gain = float32(0.1*weight), 0
		if y.ScoreGrowth == 0 || p.number("mscale", 0) != weight || p.has("attention_factor") {
			c.fail(fmt.Errorf("YaRN without equal mscale and mscale_all_dim is %w for this architecture, "+
				"where llama.cpp would scale it otherwise", ErrUnsupported))
		}
	}
	l := own[latent](s)
	l.rank, l.queryRank = c.size("kv_lora_rank", 512), c.nullableSize("q_lora_rank", 1536, 0)
	l.keyWidth, l.valueWidth = c.size("qk_nope_head_dim", 128)+s.Rope.Width, c.size("v_head_dim", 128)
	s.KVHeads, s.HeadWidth, s.valueWidth = 1, l.rank+s.Rope.Width, l.rank

	e, usual := &s.Experts, defaults.Experts
	e.Count = c.size("n_routed_experts", usual.Count)
	e.Used = c.size("num_experts_per_tok", usual.Used)
	e.Shared = c.size("n_shared_experts", usual.Shared)
	e.FeedForward = c.size("moe_intermediate_size", usual.FeedForward)
	e.DenseLayers = c.count("first_k_dense_replace", usual.DenseLayers)
	e.Scale = float32(c.positive("routed_scaling_factor", float64(usual.Scale)))
	if c.size("moe_layer_freq", 1) != 1 {
		c.fail(fmt.Errorf("a moe_layer_freq other than 1 is %w", ErrUnsupported))
	}
}

func deepSeekKeys(s *Spec, k keys) {
	l, e := own[latent](s), &s.Experts
	k.count("attention.q_lora_rank", &l.queryRank, 0)
	k.count("attention.kv_lora_rank", &l.rank, 0)
	k.count("attention.key_length_mla", &l.keyWidth, 0)
	k.count("attention.value_length_mla", &l.valueWidth, 0)
	s.valueWidth = l.rank
	if y := s.Rope.YaRN; y != nil {
		k.amount("rope.scaling.yarn_log_multiplier", &y.ScoreGrowth, 0)
	}
	expertKeys(s, k)
	k.count("expert_shared_count", &e.Shared, 0)
	k.count("leading_dense_block_count", &e.DenseLayers, 0)
	expertWeightKeys(e, k)
	gatingKey(e, k)
	expertGroupKeys(e, k)
}

func buildDeepSeek(m *nn.Model, s *Spec) {
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		h = h.Add(latentAttention(b.In("self_attn"), x, s, s.heads(m, b.Index)))
		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		h = h.Add(deepSeekFeedForward(b.In("mlp"), x, s))
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}

func latentAttention(b nn.Scope, x nn.Value, s *Spec, heads nn.Heads) nn.Value {
	const epsilon = 1e-6 // DeepSeek's code fixes it, whatever the config says
	l := own[latent](s)
	var q nn.Value
	if l.queryRank == 0 {
		q = b.Linear(x, "attn_q", "q_proj", s.Heads*l.keyWidth, nn.Matrix{})
	} else {
		q = b.Linear(x, "attn_q_a", "q_a_proj", l.queryRank, nn.Matrix{})
		q = b.Norm(q, "attn_q_a_norm", "q_a_layernorm", graph.Norm{Heads: 1, Width: l.queryRank, Epsilon: epsilon})
		q = b.Linear(q, "attn_q_b", "q_b_proj", s.Heads*l.keyWidth, nn.Matrix{})
	}
	kv := b.Linear(x, "attn_kv_a_mqa", "kv_a_proj_with_mqa", s.HeadWidth, nn.Matrix{})
	kv = b.Norm(kv, "attn_kv_a_norm", "kv_a_layernorm", graph.Norm{Heads: 1, Width: l.rank, Epsilon: epsilon})

	// transformers has each head's keys and then its values in one matrix. MLX has them apart, as GGUF does.
	plain := l.keyWidth - s.Rope.Width
	period := plain + l.valueWidth
	keys := nn.Form{Name: "kv_b_proj.weight", Shape: []int{s.Heads * period, l.rank}, Period: period}
	values := keys
	keys.Take, keys.Transposed = plain, true
	values.First, values.Take = plain, l.valueWidth

	absorbed := nn.Join(s.Heads, nn.Part{Of: q, Width: plain})
	absorbed = b.Linear(absorbed, "attn_k_b", "embed_q", l.rank, nn.Matrix{Heads: s.Heads, Forms: []nn.Form{keys}})
	q = nn.Join(s.Heads, nn.Part{Of: absorbed, Width: l.rank}, nn.Part{Of: q, First: plain, Width: s.Rope.Width})
	heads.Rope.Offset, heads.Scale = l.rank, s.scoreScale(l.keyWidth)
	x = heads.Attend(q, kv, nn.Value{})
	x = b.Linear(x, "attn_v_b", "unembed_out", l.valueWidth, nn.Matrix{Heads: s.Heads, Forms: []nn.Form{values}})
	return b.Linear(x, "attn_output", "o_proj", s.Width, nn.Matrix{})
}

func deepSeekFeedForward(b nn.Scope, x nn.Value, s *Spec) nn.Value {
	e := s.Experts
	if !e.In(b.Index) {
		return nn.GLU(b, x, nn.FeedForward{Width: s.FeedForward})
	}
	experts := e.routed()
	experts.ScoreBias = "gate.e_score_correction_bias"
	routed := nn.MoE(b, x, experts)
	if e.Shared == 0 {
		return routed
	}
	shared := nn.GLU(b.In("shared_experts"), x, nn.FeedForward{Width: e.Shared * e.FeedForward, Suffix: "_shexp"})
	return shared.Add(routed)
}
