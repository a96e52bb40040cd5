package arch

import (
	"cmp"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// mistral3 is a Llama with YaRN, whose queries grow each time that the original context is passed.
// It covers Ministral 3 and Devstral 2.
var mistral3 = architecture{
	name:         "mistral3",
	families:     []family{{"ministral3", []string{"Ministral3ForCausalLM", "Ministral3Model"}, readMistral3}},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}, factors: []string{ropeFactors}},
	mayUseWindow: true,
	readsBetas:   true,
	keys: func(s *Spec, k keys) {
		z := own[mistral3Settings](s)
		yarnBetaKeys(s, k)
		if s.Rope.YaRN != nil {
			k.amount("rope.scaling.yarn_log_multiplier", &z.damping, 0)
			k.amount("attention.temperature_scale", &z.temperature, 0)
		}
	},
	build: buildMistral3,
}

type mistral3Settings struct {
	// damping is mscale_all_dim. The magnitude that YaRN would have with it divides the usual one.
	damping     float32
	temperature float32
}

func (z *mistral3Settings) divisor(r graph.Rope) float64 {
	return graph.YaRNMagnitude(float64(r.Factor), float64(z.damping))
}

func readMistral3(c *config, v *Conversion) {
	s, z := &v.Spec, own[mistral3Settings](&v.Spec)
	c = c.withRope(map[string]any{
		"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384.0,
		"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
	})
	readDecoder(c, v, Spec{
		Vocabulary: 131072, FeedForward: 14336, Layers: 34, KVHeads: 8, HeadWidth: 128, Context: 262144, Epsilon: 1e-5,
	})
	v.setWindow(c.size("sliding_window", s.Context), nil)
	p := ropeSettings(c)
	z.damping, z.temperature = p.amount("mscale_all_dim"), p.amount("llama_4_scaling_beta")
	if s.Rope.YaRN == nil {
		if z.temperature != 0 {
			c.fail(fmt.Errorf("%sllama_4_scaling_beta without YaRN is %w", p.path, ErrUnsupported))
		}
		z.damping = 0
		return
	}
	// The key for the gain gets only what the damping does not explain, which in released models is nothing.
	s.Rope.Gain *= float32(z.divisor(s.Rope))
	if math.Abs(float64(s.Rope.Gain)-1) < 1e-6 {
		s.Rope.Gain = 1
	}
}

func buildMistral3(m *nn.Model, s *Spec) {
	z := own[mistral3Settings](s)
	decoder{adjust: func(h *nn.Heads) {
		h.Rope.Gain = float32(float64(cmp.Or(s.Rope.Gain, 1)) / z.divisor(s.Rope))
		if z.temperature != 0 {
			h.Temperature = graph.Temperature{Growth: z.temperature, Period: s.Rope.YaRN.OriginalContext}
		}
	}}.build(m, s)
}
