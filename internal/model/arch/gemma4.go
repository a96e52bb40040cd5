package arch

import (
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// gemma4 has wider heads in the layers that see all positions. The small sizes give each layer an input of its own,
// and their last layers share keys and values. 26B-A4B has experts beside its dense networks.
var gemma4 = architecture{
	name: "gemma4",
	families: []family{
		{"gemma4_text", []string{"Gemma4ForCausalLM", "Gemma4TextModel"}, func(c *config, v *Conversion) {
			readGemma4(c, v, 131072, 512, c.count("hidden_size_per_layer_input", 256))
		}},
		{"gemma4_unified_text", []string{"Gemma4UnifiedForCausalLM"}, func(c *config, v *Conversion) {
			readGemma4(c, v, 262144, 1024, 0)
		}},
	},
	fixed:     Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: normalizedSoftmax, Window: Window{Listed: true}},
	layerKeys: []string{keyKVHeads, keyFeedForward},
	keys:      gemma4Keys, check: checkGemma4, build: buildGemma4,
}

type gemma4Settings struct {
	kvHeads, feedForward         []int32 // by layer
	slidingHeadWidth, inputWidth int
	// sharing is the number of last layers that have no keys and values of their own.
	sharing    int
	keyIsValue bool // in the layers that see all positions
	logitCap   float32
}

func readGemma4(c *config, v *Conversion, context, window, inputWidth int) {
	s, g := &v.Spec, own[gemma4Settings](&v.Spec)
	v.Tied = true
	c.requireText("use_bidirectional_attention", "vision") // the tower's keys have that
	readSizes(c.without("use_bidirectional_attention"), v, Spec{
		Vocabulary: 262144, Width: 2304, FeedForward: 9216, Layers: 30, Heads: 8, KVHeads: 4, HeadWidth: 256,
		Context: context,
	})
	c.requireText("hidden_activation", "gelu_pytorch_tanh")
	c.requireFlag("attention_bias", false)
	s.Window.Size, s.Window.Layers = c.size("sliding_window", window), readSlidingLayers(c, s, 6)
	s.Window.Layers[len(s.Window.Layers)-1] = false // transformers sees to that
	g.inputWidth, g.sharing = inputWidth, c.count("num_kv_shared_layers", 0)
	g.keyIsValue, g.logitCap = c.flag("attention_k_eq_v", false), float32(c.positive("final_logit_softcapping", 0))
	if inputWidth > 0 && c.size("vocab_size_per_layer_input", 262144) != s.Vocabulary {
		c.reject("vocab_size_per_layer_input", "vocab_size, or llama.cpp would not load the model")
	}
	full := headSizes{c.size("global_head_dim", 512), s.KVHeads}
	if g.keyIsValue {
		full.kvHeads = c.size("num_global_key_value_heads", s.KVHeads)
	}
	full = readFullHeads(c, s, full)
	for layer, slides := range s.Window.Layers {
		kvHeads, feedForward := full.kvHeads, s.FeedForward
		if slides {
			kvHeads = s.KVHeads
		}
		if layer >= s.Layers-g.sharing && c.flag("use_double_wide_mlp", false) {
			feedForward = min(2*feedForward, maxSize)
		}
		g.kvHeads, g.feedForward = append(g.kvHeads, int32(kvHeads)), append(g.feedForward, int32(feedForward))
	}
	g.slidingHeadWidth, s.HeadWidth = s.HeadWidth, full.width
	readProportionalRope(c, v)
	if e := &s.Experts; c.flag("enable_moe_block", false) {
		e.Count, e.Used = c.size("num_experts", 0), c.size("top_k_experts", 0)
		if e.Count == 0 {
			c.reject("num_experts", "given with enable_moe_block")
		}
		e.FeedForward = c.size("moe_intermediate_size", c.size("expert_intermediate_size", 0))
	}
}

func gemma4Keys(s *Spec, k keys) {
	g, w := own[gemma4Settings](s), &s.Window
	k.sizes(keyKVHeads, s, &g.kvHeads, s.KVHeads)
	k.sizes(keyFeedForward, s, &g.feedForward, s.FeedForward)
	k.count(keyWindow, &w.Size, 0)
	w.Layers = s.eachLayer(func(layer int) bool { return w.Layers != nil && w.Layers[layer] })
	k.layerFlags(keyWindowPattern, s, w.Layers)
	k.amount(keySlidingRopeBase, &w.RopeBase, defaultRopeBase)
	k.count(keyKeyWidth+"_swa", &g.slidingHeadWidth, s.HeadWidth)
	k.exactly(keyValueWidth+"_swa", g.slidingHeadWidth)
	k.exactly(keyRopeWidth+"_swa", g.slidingHeadWidth)
	k.count("attention.shared_kv_layers", &g.sharing, 0)
	k.count("embedding_length_per_layer_input", &g.inputWidth, 0)
	if k.has("final_logit_softcapping", g.logitCap != 0) {
		k.amount("final_logit_softcapping", &g.logitCap, 0)
	}
	if k.has(keyExperts, s.Experts.Count > 0) {
		expertKeys(s, k)
	}
}

func checkGemma4(s *Spec) error {
	g := own[gemma4Settings](s)
	switch first := s.Layers - g.sharing; {
	case g.sharing > 0 && (first < 2 || !s.Window.Slides(first-2) || s.Window.Slides(first-1)):
		return fmt.Errorf("%d layers that share keys and values are %w unless a sliding layer and then a full one "+
			"come just before them: llama.cpp takes those two", g.sharing, ErrUnsupported)
	case g.slidingHeadWidth < 2 || g.slidingHeadWidth%2 != 0 || max(g.slidingHeadWidth, g.inputWidth) > maxHeadWidth:
		return fmt.Errorf("sliding heads of width %d must be even, and they and per-layer inputs of width %d "+
			"may not pass %d", g.slidingHeadWidth, g.inputWidth, maxHeadWidth)
	case slices.ContainsFunc(g.kvHeads, func(kvHeads int32) bool { return s.Heads%int(kvHeads) != 0 }):
		return fmt.Errorf("%d attention heads cannot be shared out among each layer's key-value heads", s.Heads)
	}
	return nil
}

func gemma4Heads(m *nn.Model, s *Spec, layer int) nn.Heads {
	g, h := own[gemma4Settings](s), s.heads(m, layer)
	h.KVHeads, h.Scale = int(g.kvHeads[layer]), 1
	if s.Window.Slides(layer) {
		h.KeyWidth, h.ValueWidth, h.WholeImages = g.slidingHeadWidth, g.slidingHeadWidth, true
		h.Rope.Rope = graph.Rope{Kind: s.Rope.Kind, Width: g.slidingHeadWidth, Base: s.Window.RopeBase}
	} else {
		h.Rope.Factors = m.Computed(ropeFactors, s.Rope.Width/2)
	}
	return h
}

func buildGemma4(m *nn.Model, s *Spec) {
	g := own[gemma4Settings](s)
	var inputs nn.PerLayerInputs
	h := m.Embed("model.embed_tokens").Scale(float32(math.Sqrt(float64(s.Width))))
	if g.inputWidth > 0 {
		h, inputs = m.EmbedPerLayer(h, "model", g.inputWidth)
	}
	first := s.Layers - g.sharing
	var sliding, full nn.SharedKV
	for b := range m.Blocks("model.layers") {
		heads, slides := gemma4Heads(m, s, b.Index), s.Window.Slides(b.Index)
		shared := &full
		if slides {
			shared = &sliding
		}
		var kv nn.KV
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		if b.Index < first {
			x, kv = nn.NormedAttention(b.In("self_attn"), x, heads, g.keyIsValue && !slides)
		} else {
			x = shared.Attention(b.In("self_attn"), x, heads)
		}
		h = h.Add(b.RMSNorm(x, "post_attention_norm", "post_attention_layernorm"))
		if g.sharing > 0 && (b.Index == first-2 || b.Index == first-1) {
			h, *shared = kv.Share(b, h)
		}

		x = b.RMSNorm(h, "ffn_norm", "pre_feedforward_layernorm")
		x = nn.GLU(b.In("mlp"), x, nn.FeedForward{Width: int(g.feedForward[b.Index]), Activation: graph.GELU})
		if s.Experts.Count > 0 {
			x = b.RMSNorm(x, "post_ffw_norm_1", "post_feedforward_layernorm_1").Add(gemma4Experts(b, h, s))
		}
		h = h.Add(b.RMSNorm(x, "post_ffw_norm", "post_feedforward_layernorm"))
		if g.inputWidth > 0 {
			h = h.Add(inputs.Branch(b, h))
		}
		h = b.Gain(h, "layer_output_scale", "layer_scalar")
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
	m.Graph().LogitCap = g.logitCap
}

func gemma4Experts(b nn.Scope, h nn.Value, s *Spec) nn.Value {
	e := s.Experts.routed()
	e.RouterModule, e.Scales, e.Activation, e.Fused = "router.proj", "router.per_expert_scale", graph.GELU, true
	e.Input = b.RMSNorm(h, "pre_ffw_norm_2", "pre_feedforward_layernorm_2")
	x := b.BareRMSNorm(h, "ffn_gate_inp.scale", "router.scale").Scale(float32(1 / math.Sqrt(float64(s.Width))))
	return b.RMSNorm(nn.MoE(b, x, e), "post_ffw_norm_2", "post_feedforward_layernorm_2")
}
