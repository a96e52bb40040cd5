package arch

import (
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// gemma3 has norms after its layers too, and a sliding window in most.
var gemma3 = architecture{
	name:     "gemma3",
	families: []family{{"gemma3_text", []string{"Gemma3ForCausalLM", "Gemma3TextModel"}, readGemma3}},
	fixed:    Spec{Rope: graph.Rope{Kind: graph.RopeHalves}},
	keys: func(s *Spec, k keys) {
		if w := &s.Window; k.has(keyWindow, w.Size > 0) {
			k.count(keyWindow, &w.Size, 0)
			k.count("attention.sliding_window_pattern", &w.Period, 6)
			k.amount("rope.freq_base_swa", &w.RopeBase, defaultRopeBase)
			if w.Period == 0 { // every layer
				w.Period = s.Layers + 1
			}
		}
	},
	build: buildGemma3,
}

func readGemma3(c *config, v *Conversion) {
	s := &v.Spec
	v.Tied, s.Rope.Base = true, 1e6
	readSizes(c, v, Spec{
		Vocabulary: 262208, Width: 2304, FeedForward: 9216, Layers: 26,
		Heads: 8, KVHeads: 4, HeadWidth: 256, Context: 131072,
	})
	c.requireText("hidden_activation", "gelu_pytorch_tanh")
	c.requireFlag("attention_bias", false)
	if c.has("final_logit_softcapping") || c.has("attn_logit_softcapping") {
		c.fail(fmt.Errorf("capped logits (final_logit_softcapping, attn_logit_softcapping) are %w", ErrUnsupported))
	}
	whole, sliding := ropeSettings(c), c.object("rope_parameters").object("sliding_attention")
	if whole.has("full_attention") {
		whole = whole.object("full_attention")
	}
	readRope(c, whole, v)
	sliding.requireText("rope_type", "default")
	s.Window = Window{
		Size: c.size("sliding_window", 4096), Period: slidingPeriod(c, s.Layers),
		RopeBase: float32(sliding.positive("rope_theta", c.positive("rope_local_base_freq", defaultRopeBase))),
	}
	if s.Window.Period == 1 {
		s.Window = Window{}
	}
	// GGUF has no key for the scale of the scores, so any other than llama.cpp's goes into the queries.
	ratio := float32(1/math.Sqrt(c.positive("query_pre_attn_scalar", 256))) / gemma3ScoreScale(s)
	if ratio != 1 {
		v.queryScale = ratio
	}
}

func slidingPeriod(c *config, layers int) int {
	kinds := c.texts("layer_types")
	if kinds == nil {
		return c.size("sliding_window_pattern", 6)
	}
	period := slices.Index(kinds, "full_attention") + 1
	if period == 0 {
		period = max(6, layers+1)
	}
	for layer, kind := range kinds {
		if (kind == "sliding_attention") != (Window{Size: 1, Period: period}).Slides(layer) {
			c.fail(fmt.Errorf("layer_types without a fixed period are %w", ErrUnsupported))
		}
	}
	return period
}

func gemma3ScoreScale(s *Spec) float32 {
	if s.Layers == 62 { // llama.cpp knows the 27B by its depth
		return s.scoreScale(s.Width / s.Heads)
	}
	return s.scoreScale(s.HeadWidth)
}

func buildGemma3(m *nn.Model, s *Spec) {
	m.NormShift = 1
	h := m.Embed("model.embed_tokens").Scale(float32(math.Sqrt(float64(s.Width))))
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.QKNorm, heads.Scale = true, gemma3ScoreScale(s)
		if s.Window.Slides(b.Index) { // its positions are not stretched
			heads.Rope.Rope = graph.Rope{Kind: s.Rope.Kind, Width: s.Rope.Width, Base: s.Window.RopeBase}
		}
		x := nn.Attention(b, b.RMSNorm(h, "attn_norm", "input_layernorm"), heads)
		h = h.Add(b.RMSNorm(x, "post_attention_norm", "post_attention_layernorm"))

		x = b.RMSNorm(h, "ffn_norm", "pre_feedforward_layernorm")
		x = nn.GLU(b.In("mlp"), x, nn.FeedForward{Width: s.FeedForward, Activation: graph.GELU})
		h = h.Add(b.RMSNorm(x, "post_ffw_norm", "post_feedforward_layernorm"))
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}
