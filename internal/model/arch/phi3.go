package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// phi3 is Llama with fused matrices. It covers Phi-3, Phi-3.5 and Phi-4.
var phi3 = architecture{
	name: "phi3",
	families: []family{
		{"phi3", []string{"Phi3ForCausalLM", "Phi3Model"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32064, Width: 3072, FeedForward: 8192, Context: 4096, Epsilon: 1e-5})
			s := &v.Spec
			if s.Heads*s.HeadWidth != s.Width {
				c.fail(fmt.Errorf("%d heads of %d in a width of %d are %w: llama.cpp loads no such Phi-3",
					s.Heads, s.HeadWidth, s.Width, ErrUnsupported))
			}
			v.setWindow(c.size("sliding_window", s.Context), nil)
		}},
	},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, factors: []string{shortRopeFactors, longRopeFactors}},
	partialRope:  true,
	mayUseWindow: true,
	keys: func(s *Spec, k keys) {
		if s.Rope.YaRN == nil && k.has(keyOriginalContext, s.Rope.ShortContext > 0) {
			k.count(keyOriginalContext, &s.Rope.ShortContext, 0)
		}
		k.count(keyWindow, new(0), 0) // older builds of llama.cpp want it, and none heeds it
	},
	build: buildPhi3,
}

func buildPhi3(m *nn.Model, s *Spec) {
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		qkv := b.FusedLinear(x, "attn_qkv", "self_attn.qkv_proj", heads.Widths(), nn.Matrix{})
		x = heads.Attend(qkv[0], qkv[1], qkv[2])
		h = h.Add(b.Linear(x, "attn_output", "self_attn.o_proj", s.Width, nn.Matrix{}))

		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		gateUp := b.FusedLinear(x, "ffn_up", "mlp.gate_up_proj", []int{s.FeedForward, s.FeedForward}, nn.Matrix{})
		x = gateUp[0].Activate(graph.SiLU).Mul(gateUp[1])
		h = h.Add(b.Linear(x, "ffn_down", "mlp.down_proj", s.Width, nn.Matrix{}))
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}
