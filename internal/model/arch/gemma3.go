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
	keys:     gemma3Keys,
	build:    func(m *nn.Model, s *Spec) { m.Head(gemma3States(m, s)) },
}

func gemma3Keys(s *Spec, k keys) {
	if w := &s.Window; k.has(keyWindow, w.Size > 0) {
		k.count(keyWindow, &w.Size, 0)
		w.periodKey(s, k, 6)
		k.amount(keySlidingRopeBase, &w.RopeBase, defaultRopeBase)
	}
}

func readGemma3(c *config, v *Conversion) {
	if c.flag("use_bidirectional_attention", false) {
		v.architecture, v.Spec = &gemmaEmbedding, gemmaEmbedding.newSpec()
		c = c.without("is_causal")
	}
	s := &v.Spec
	v.Tied, s.Rope.Base = true, 1e6
	readSizes(c.without("use_bidirectional_attention"), v, Spec{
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
	if s.Window.Period == 1 && !s.Encoder {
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
	if s.Layers == 62 && !s.Encoder { // llama.cpp knows the 27B by its depth
		return s.scoreScale(s.Width / s.Heads)
	}
	return s.scoreScale(s.HeadWidth)
}

func gemma3States(m *nn.Model, s *Spec) nn.Value {
	m.NormShift = 1
	h := m.Embed("model.embed_tokens").Scale(float32(math.Sqrt(float64(s.Width))))
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.QKNorm, heads.Scale, heads.WholeImages = true, gemma3ScoreScale(s), !s.Encoder
		if s.Window.Slides(b.Index) { // its positions are not stretched
			heads.Rope.Rope = graph.Rope{Kind: s.Rope.Kind, Width: s.Rope.Width, Base: s.Window.RopeBase}
		}
		if s.Encoder && heads.Window > 0 { // half of it lies on each side
			heads.Window = heads.Window/2 + 1
		}
		x := nn.Attention(b, b.RMSNorm(h, "attn_norm", "input_layernorm"), heads)
		h = h.Add(b.RMSNorm(x, "post_attention_norm", "post_attention_layernorm"))

		x = b.RMSNorm(h, "ffn_norm", "pre_feedforward_layernorm")
		x = nn.GLU(b.In("mlp"), x, nn.FeedForward{Width: s.FeedForward, Activation: graph.GELU})
		h = h.Add(b.RMSNorm(x, "post_ffw_norm", "post_feedforward_layernorm"))
	}
	return m.RMSNorm(h, "output_norm", "model.norm")
}
