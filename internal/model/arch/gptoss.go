package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// gptOSS has attention sinks, a short window in every other layer, and biases everywhere.
var gptOSS = architecture{
	name:     "gpt-oss",
	families: []family{{"gpt_oss", []string{"GptOssForCausalLM", "GptOssModel"}, readGPTOSS}},
	fixed:    Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: normalizedSoftmax, Window: Window{Period: 2}},
	keys: func(s *Spec, k keys) {
		expertKeys(s, k)
		yarnBetaKeys(s, k)
		w := &s.Window
		k.count(keyWindow, &w.Size, 0)
		if k.has(keyWindowPattern, w.Period != 2) {
			w.periodKey(s, k, 2)
		}
		if k.has(keySlidingRopeBase, false) {
			k.amount(keySlidingRopeBase, &w.RopeBase, 0)
		}
	},
	build: buildGPTOSS,
}

func readGPTOSS(c *config, v *Conversion) {
	s := &v.Spec
	s.Rope.Base = 150000
	c = c.withRope(map[string]any{
		"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096.0,
	})
	readDecoder(c, v, Spec{
		Vocabulary: 201088, Width: 2880, FeedForward: 2880, Layers: 36, Heads: 64, KVHeads: 8, HeadWidth: 64,
		Context: 131072, Epsilon: 1e-5,
	})
	c.requireFlag("attention_bias", true)
	c.requireFlag("tie_word_embeddings", false)
	if c.number("swiglu_limit", simd.SwiGLULimit) != simd.SwiGLULimit ||
		c.number("swiglu_alpha", simd.SwiGLUAlpha) != simd.SwiGLUAlpha {
		c.fail(fmt.Errorf("a swiglu_limit other than %d, or a swiglu_alpha other than %g, is %w: "+
			"GGUF cannot express it", simd.SwiGLULimit, simd.SwiGLUAlpha, ErrUnsupported))
	}
	s.Window.Size = c.size("sliding_window", 128)
	if c.has("layer_types") {
		s.Window.Period = slidingPeriod(c, s.Layers)
	}
	e := &s.Experts
	e.Count, e.Used = c.size("num_local_experts", c.size("num_experts", 128)), c.size("num_experts_per_tok", 4)
	e.FeedForward = s.FeedForward
}

func buildGPTOSS(m *nn.Model, s *Spec) {
	experts := s.Experts.routed()
	experts.RouterModule, experts.Clamped = "router", true
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.InputBias, heads.OutputBias, heads.HasSinks = nn.Bias, nn.Bias, true
		if s.Window.Slides(b.Index) && s.Window.RopeBase != 0 {
			heads.Rope.Base = s.Window.RopeBase
		}
		h = h.Add(nn.Attention(b, b.RMSNorm(h, "attn_norm", "input_layernorm"), heads))
		h = h.Add(nn.MoE(b.In("mlp"), b.RMSNorm(h, "post_attention_norm", "post_attention_layernorm"), experts))
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}
