package arch

import (
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// granite is Llama with four multipliers.
var granite = architecture{
	name:     "granite",
	families: []family{{"granite", []string{"GraniteForCausalLM", "GraniteModel"}, readGranite}},
	fixed:    Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}, factors: []string{ropeFactors}},
	keys: func(s *Spec, k keys) {
		graniteKeys(s, k)
		graniteRopeKey(s, k)
	},
	build: buildDenseGranite,
}

type graniteSettings struct {
	embeddingScale, attentionScale, residualScale float32
	// logitScale divides the logits.
	logitScale float32
	noRope     bool
}

func readGranite(c *config, v *Conversion) {
	readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 11008, Context: 2048})
	g := own[graniteSettings](&v.Spec)
	g.embeddingScale = float32(c.positive("embedding_multiplier", 1))
	g.attentionScale = float32(c.positive("attention_multiplier", 1))
	g.residualScale = float32(c.positive("residual_multiplier", 1))
	g.logitScale = float32(c.positive("logits_scaling", 1))
}

func graniteKeys(s *Spec, k keys) {
	g := own[graniteSettings](s)
	k.amount("attention.scale", &g.attentionScale, s.scoreScale(s.HeadWidth))
	k.amount("embedding_scale", &g.embeddingScale, 1)
	k.amount("residual_scale", &g.residualScale, 1)
	k.amount("logit_scale", &g.logitScale, 1)
	k.passOver(stateSpaceKeyNames...) // a Granite 4 has them even without a layer of Mamba
}

func graniteRopeKey(s *Spec, k keys) {
	if g := own[graniteSettings](s); k.has(keyRopeSwitch, g.noRope) {
		rotates := !g.noRope
		k.flag(keyRopeSwitch, &rotates)
		g.noRope = !rotates
	}
}

// buildDenseGranite also takes the names of Granite 4, whose network is a shared expert without the others.
func buildDenseGranite(m *nn.Model, s *Spec) {
	network := nn.FeedForward{
		Width: s.FeedForward, Bias: nn.OptionalBias,
		Gate: "gate_proj", Up: "up_proj", GateUp: "input_linear", Down: "down_proj|output_linear",
	}
	buildGranite(m, s, func(b nn.Scope, x nn.Value) nn.Value { return nn.GLU(b.In("mlp|shared_mlp"), x, network) })
}

func buildGranite(m *nn.Model, s *Spec, feedForward func(b nn.Scope, x nn.Value) nn.Value) {
	g := own[graniteSettings](s)
	h := m.Embed("model.embed_tokens").Scale(g.embeddingScale)
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.Scale, heads.NoRope = g.attentionScale, g.noRope
		heads.InputBias, heads.OutputBias = nn.OptionalBias, nn.OptionalBias
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		if s.Attends(b.Index) {
			x = nn.Attention(b, x, heads)
		} else {
			x = nn.Mamba2(b.In("mamba"), x, *own[nn.StateSpace](s))
		}
		h = h.Add(x.Scale(g.residualScale))
		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		h = h.Add(feedForward(b, x).Scale(g.residualScale))
	}
	// The head has no bias, so its input may take the logits' scale.
	m.Head(m.RMSNorm(h, "output_norm", "model.norm").Scale(1 / g.logitScale))
}
