package arch

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// In Nemotron-H each layer is only one of Mamba-2, attention without RoPE, and a network with squared ReLU.
// In Nemotron 3 that network is a mixture of experts, which may work in a narrower space.
var (
	nemotronH    = nemotron("nemotron_h", "", family{"nemotron_h", []string{"NemotronHForCausalLM"}, readNemotron})
	nemotronHMoE = nemotron("nemotron_h_moe", "mtp.layers.0.eh_proj.weight")
)

type nemotronSettings struct {
	feeds                    []bool // which layers are the network
	sharedWidth, latentWidth int
}

func nemotron(name, draftTensor string, families ...family) architecture {
	return architecture{
		name: name, families: families, draftTensor: draftTensor, newDraft: true,
		fixed:     Spec{Experts: Experts{Router: graph.Router{Sigmoid: true, Scale: 1}}},
		layerNorm: true, layerKeys: []string{keyKVHeads, keyFeedForward},
		keys: nemotronKeys, check: checkNemotron, build: buildNemotron,
	}
}

// nemotronPattern has a letter for each layer: M for Mamba-2, * for attention, - for a network and E for experts.
func nemotronPattern(c *config) string {
	const listKey = "layers_block_type"
	if !c.has(listKey) {
		return c.text("hybrid_override_pattern", "")
	}
	letters := map[string]string{
		"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E",
	}
	var pattern strings.Builder
	for _, kind := range c.texts(listKey) {
		if letters[kind] == "" {
			c.reject(listKey, "a list of linear_attention, full_attention, mlp and moe")
		}
		pattern.WriteString(letters[kind])
	}
	return pattern.String()
}

func readNemotron(c *config, v *Conversion) {
	s := &v.Spec
	readSizes(c, v, Spec{Vocabulary: 131072, FeedForward: 21504, Context: 4096, KVHeads: 8, HeadWidth: 128})
	s.HeadWidth = c.size("head_dim", c.size("attention_head_dim", 128))
	s.Epsilon = float32(c.positive("layer_norm_epsilon", 1e-5))
	c.requireText("mlp_hidden_act", "relu2")
	c.requireText("mamba_hidden_act", "silu", "swish")
	for _, key := range []string{"attention_bias", "use_bias", "mamba_proj_bias"} {
		c.requireFlag(key, false)
	}
	requireFreeStep(c, "time_step_limit")
	requireFreeStep(c, "mamba_dt_limit")
	*own[nn.StateSpace](s) = nn.StateSpace{
		Heads: c.size("mamba_num_heads", 128), Inner: c.size("mamba_num_heads", 128) * c.size("mamba_head_dim", 64),
		KeyHeads: c.size("mamba_n_groups", c.size("n_groups", 8)), KeyWidth: c.size("ssm_state_size", 128),
		Taps: c.size("mamba_d_conv", c.size("conv_kernel", 4)),
	}
	pattern := nemotronPattern(c)
	if strings.Trim(pattern, "M*-") != "" && strings.Trim(pattern, "M*E") != "" {
		c.fail(fmt.Errorf("the layers %.120q are %w: they must be M, * and either - or E", pattern, ErrUnsupported))
	}
	if c.has("sliding_window") || c.has("block_configs") {
		c.fail(fmt.Errorf("sliding_window and block_configs are %w in Nemotron-H", ErrUnsupported))
	}
	s.Layers = len(pattern)
	n := own[nemotronSettings](s)
	s.attends = s.eachLayer(func(layer int) bool { return pattern[layer] == '*' })
	n.feeds = s.eachLayer(func(layer int) bool { return pattern[layer] == '-' || pattern[layer] == 'E' })
	if strings.Contains(pattern, "E") {
		v.architecture, s.Architecture = &nemotronHMoE, nemotronHMoE.name
		readNemotronExperts(c, s)
	}
}

func readNemotronExperts(c *config, s *Spec) {
	e, n := &s.Experts, own[nemotronSettings](s)
	e.Count, e.Used, e.Shared = c.size("n_routed_experts", 8), c.size("num_experts_per_tok", 2), 1
	e.Groups, e.GroupsUsed = c.size("n_group", 1), c.size("topk_group", 1)
	e.Normalized, e.Scale = c.flag("norm_topk_prob", true), float32(c.positive("routed_scaling_factor", 1))
	e.FeedForward = c.size("moe_intermediate_size", 7688)
	s.FeedForward = e.FeedForward
	n.sharedWidth, n.latentWidth = c.size("moe_shared_expert_intermediate_size", 7688), c.count("moe_latent_size", 0)
	c.requireFlag("mlp_bias", false)
}

func nemotronKeys(s *Spec, k keys) {
	e, n := &s.Experts, own[nemotronSettings](s)
	stateSpaceKeys(s, k)
	k.layerSizes(keyKVHeads, s, s.KVHeads, &s.attends)
	k.layerSizes(keyFeedForward, s, s.FeedForward, &n.feeds)
	k.amount("attention.layer_norm_rms_epsilon", &s.Epsilon, s.Epsilon)
	k.flag(keyRopeSwitch, new(false))
	k.passOver(keyRopeWidth, keyRopeBase)
	if !k.has(keyExperts, e.Count > 0) {
		return
	}
	expertKeys(s, k)
	expertWeightKeys(e, k)
	expertGroupKeys(e, k)
	k.count("expert_shared_count", &e.Shared, 0)
	k.count(keySharedWidth, &n.sharedWidth, 0)
	if k.has("moe_latent_size", n.latentWidth > 0) {
		k.count("moe_latent_size", &n.latentWidth, 0)
	}
}

func checkNemotron(s *Spec) error {
	n := own[nemotronSettings](s)
	both := s.eachLayer(func(layer int) bool { return s.Attends(layer) && n.feeds[layer] })
	if slices.Contains(both, true) || s.Experts.Count > 0 && n.sharedWidth == 0 {
		return fmt.Errorf("a Nemotron with two kinds in one layer, or experts but no shared one, is %w", ErrUnsupported)
	}
	return checkStateSpace(s)
}

func buildNemotron(m *nn.Model, s *Spec) {
	attention := func(b nn.Scope, x nn.Value) nn.Value {
		heads := s.heads(m, b.Index)
		// llama.cpp's converter orders the rows as for Llama's RoPE, though there is none.
		heads.Rope.Kind, heads.NoRope = graph.RopeAdjacent, true
		return nn.OwnAttention(b.In("mixer"), x, heads)
	}
	h := m.Embed("backbone.embeddings|backbone.embedding|model.embeddings")
	for b := range m.Blocks("backbone.layers|model.layers") {
		switch x := b.RMSNorm(h, "attn_norm", "norm"); {
		case s.Attends(b.Index):
			h = h.Add(attention(b, x))
		case own[nemotronSettings](s).feeds[b.Index]:
			h = h.Add(nemotronFeedForward(b.In("mixer"), x, s))
		default:
			h = h.Add(nn.Mamba2(b.In("mixer"), x, *own[nn.StateSpace](s)))
		}
	}
	m.Head(m.RMSNorm(h, "output_norm", "backbone.norm_f|model.norm_f"))
	if s.DraftLayers == 0 {
		return
	}
	m.Draft(nn.DraftModules{
		EmbeddingNorm: "mtp.layers.0.enorm", StateNorm: "mtp.layers.0.hnorm",
		Projection: "mtp.layers.0.eh_proj", FinalNorm: "mtp.layers.1.final_layernorm",
	}, func(b nn.Scope, h nn.Value) nn.Value {
		first, second := b.In("mtp.layers.0"), b.In("mtp.layers.1")
		h = h.Add(attention(first, first.RMSNorm(h, "attn_norm", "norm")))
		return h.Add(nemotronFeedForward(second.In("mixer"), second.RMSNorm(h, "post_attention_norm", "norm"), s))
	})
}

func nemotronFeedForward(b nn.Scope, x nn.Value, s *Spec) nn.Value {
	if s.Experts.Count == 0 {
		return nn.MLP(b, x, nn.FeedForward{Width: s.FeedForward, Activation: graph.SquaredReLU, Bias: nn.OptionalBias})
	}
	n, experts := own[nemotronSettings](s), s.Experts.routed()
	experts.Ungated, experts.Activation, experts.ScoreBias = true, graph.SquaredReLU, "gate.e_score_correction_bias"
	if n.latentWidth > 0 {
		experts.Input = b.Linear(x, "ffn_latent_down", "fc1_latent_proj", n.latentWidth, nn.Matrix{})
	}
	routed := nn.MoE(b, x, experts)
	if n.latentWidth > 0 {
		routed = b.Linear(routed, "ffn_latent_up", "fc2_latent_proj", s.Width, nn.Matrix{})
	}
	shared := nn.FeedForward{Width: n.sharedWidth, Activation: graph.SquaredReLU, Suffix: "_shexp"}
	return nn.MLP(b.In("shared_experts"), x, shared).Add(routed)
}
