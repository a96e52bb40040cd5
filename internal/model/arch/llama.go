package arch

import (
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// llama also covers SmolLM2, Mistral and Mixtral.
var llama = architecture{
	name: "llama",
	families: []family{
		{"llama", []string{"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 11008, Context: 2048})
		}},
		{"mistral", []string{"MistralForCausalLM", "MistralModel"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 14336, Context: 131072, KVHeads: 8})
			v.setWindow(c.nullableSize("sliding_window", 4096, v.Spec.Context), nil)
		}},
		{"mixtral", []string{"MixtralForCausalLM", "MixtralModel"}, func(c *config, v *Conversion) {
			s := &v.Spec
			s.Rope.Base = 1e6
			readDecoder(c, v, Spec{Vocabulary: 32000, FeedForward: 14336, Context: 131072, KVHeads: 8, Epsilon: 1e-5})
			s.Experts.Count = c.size("num_local_experts", 8)
			s.Experts.Used = c.size("num_experts_per_tok", 2)
			s.Experts.FeedForward = s.FeedForward
			v.setWindow(c.size("sliding_window", s.Context), nil)
		}},
	},
	fixed: Spec{
		Rope: graph.Rope{Kind: graph.RopeAdjacent}, Experts: normalizedSoftmax, factors: []string{ropeFactors},
	},
	mayUseWindow: true,
	keys: func(s *Spec, k keys) {
		if k.has(keyExperts, s.Experts.Count > 0) {
			expertKeys(s, k)
		}
	},
	build: decoder{inputBias: nn.OptionalBias, otherBias: nn.OptionalBias}.build,
}
