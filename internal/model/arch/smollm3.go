package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// smolLM3 is Llama without RoPE in every fourth layer.
var smolLM3 = architecture{
	name:         "smollm3",
	families:     []family{{"smollm3", []string{"SmolLM3ForCausalLM", "SmolLM3Model"}, readSmolLM3}},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}},
	mayUseWindow: true,
	build:        buildSmolLM3,
}

// smolLM3Rotates is fixed in llama.cpp, and no key says it.
func smolLM3Rotates(layer int) bool { return (layer+1)%4 != 0 }

func readSmolLM3(c *config, v *Conversion) {
	s := &v.Spec
	v.Tied, s.Rope.Base = true, 2e6
	readDecoder(c, v, Spec{
		Vocabulary: 128256, Width: 2048, FeedForward: 11008, Layers: 36, Heads: 16, KVHeads: 4, Context: 32768,
	})
	c.requireFlag("attention_bias", false)
	c.requireFlag("mlp_bias", false)

	listed := lookup[[]any](c, "no_rope_layers", nil, "a list")
	interval, kinds := c.size("no_rope_layer_interval", 4), c.texts("layer_types")
	sliding := make([]bool, min(s.Layers, maxLayers))
	for layer := range sliding {
		rotates := (layer+1)%interval != 0
		if listed != nil {
			rotates = layer < len(listed) && listed[layer] != 0.0 && listed[layer] != false
		}
		if rotates != smolLM3Rotates(layer) {
			c.fail(fmt.Errorf("no_rope_layers other than every fourth are %w: GGUF cannot express them",
				ErrUnsupported))
		}
		sliding[layer] = !rotates
		if kinds != nil {
			sliding[layer] = layer < len(kinds) && kinds[layer] == "sliding_attention"
		}
	}
	if c.flag("use_sliding_window", false) && slices.Contains(sliding, true) {
		v.setWindow(c.size("sliding_window", s.Context), sliding)
	}
}

func buildSmolLM3(m *nn.Model, s *Spec) {
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		heads := s.heads(m, b.Index)
		heads.NoRope = !smolLM3Rotates(b.Index)
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		h = h.Add(nn.Attention(b, x, heads))
		x = b.RMSNorm(h, "ffn_norm", "post_attention_layernorm")
		h = h.Add(nn.GLU(b.In("mlp"), x, nn.FeedForward{Width: s.FeedForward}))
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
}
