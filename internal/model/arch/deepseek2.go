package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// deepSeek2 covers DeepSeek V2 and V3, Kimi K2, whose class is V3's, and GLM-4.7-Flash.
var deepSeek2 = architecture{
	name: "deepseek2",
	families: []family{
		{"deepseek_v2", []string{"DeepseekV2ForCausalLM", "DeepseekV2Model"}, readDeepSeekV2},
		{"deepseek_v3", []string{"DeepseekV3ForCausalLM", "DeepseekV3Model"}, readDeepSeekV3},
		{"glm4_moe_lite", []string{"Glm4MoeLiteForCausalLM", "Glm4MoeLiteModel"}, readGLMLite},
	},
	fixed:       Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}},
	partialRope: true,
	draftTensor: draftInLayers,
	newDraft:    true,
	keys:        deepSeekKeys,
	check:       checkLatent,
	build:       buildDeepSeek,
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

// deepSeekLatent has the defaults of a config, in which keyWidth leaves out the rotated values.
var deepSeekLatent = latent{queryRank: 1536, keyWidth: 128, valueWidth: 128}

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
	readDeepSeek(c, v, deepSeekLatent, Spec{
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
	readDeepSeek(c, v, deepSeekLatent, Spec{
		Vocabulary: 129280, Width: 7168, FeedForward: 18432, Layers: 61, Heads: 128, Context: 4096,
		Experts: Experts{
			Router: graph.Router{Count: 256, Used: 8, Scale: 2.5}, Shared: 1, FeedForward: 2048, DenseLayers: 3,
		},
	})
	readSigmoidRouter(c, &v.Spec.Experts, 8, 4)
}

func readDeepSeek(c *config, v *Conversion, usual latent, defaults Spec) {
	s := &v.Spec
	v.leavesDraft = true // as llama.cpp's converter does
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
	l.rank, l.queryRank = c.size("kv_lora_rank", 512), c.nullableSize("q_lora_rank", usual.queryRank, 0)
	l.keyWidth = c.size("qk_nope_head_dim", usual.keyWidth) + s.Rope.Width
	l.valueWidth = c.size("v_head_dim", usual.valueWidth)
	s.KVHeads, s.HeadWidth, s.valueWidth = 1, l.rank+s.Rope.Width, l.rank
	readDeepSeekExperts(c, s, defaults.Experts)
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
	// The converter's GLM-4.7-Flash does not state its sigmoid, so llama.cpp knows it by its sizes.
	if !k.has(keyGating, true) && (s.Layers == 47 || s.Layers == 48) {
		k.count(keyVocabulary, &s.Vocabulary, 0)
		e.Sigmoid = s.Vocabulary == 154880
	}
	deepSeekExpertKeys(s, k)
}

func buildDeepSeek(m *nn.Model, s *Spec) {
	buildWithDraft(m, s, func(b nn.Scope, h nn.Value) nn.Value {
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		h = h.Add(latentAttention(b.In("self_attn"), x, s, s.heads(m, b.Index)))
		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		return h.Add(deepSeekFeedForward(b.In("mlp"), x, s))
	})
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
