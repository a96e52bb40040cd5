package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
)

// qwen3MoE is Qwen3 with experts in every layer.
var qwen3MoE = architecture{
	name: "qwen3moe",
	families: []family{
		{"qwen3_moe", []string{"Qwen3MoeForCausalLM", "Qwen3MoeModel"}, func(c *config, v *Conversion) {
			readDecoder(c, v, Spec{
				Vocabulary: 151936, Width: 2048, FeedForward: 6144, Layers: 24, KVHeads: 4, Context: 32768,
			})
			e := &v.Spec.Experts
			e.Count, e.Used = c.size("num_local_experts", c.size("num_experts", 128)), c.size("num_experts_per_tok", 8)
			e.FeedForward = c.size("moe_intermediate_size", 768)
			c.requireFlag("attention_bias", false)
			if !c.flag("norm_topk_prob", false) {
				c.fail(fmt.Errorf("norm_topk_prob = false is %w: "+
					"llama.cpp always normalizes the weights of a Qwen3's experts", ErrUnsupported))
			}
			requireExpertsInAllLayers(c)
			if c.flag("use_sliding_window", false) {
				v.setWindow(c.nullableSize("sliding_window", 4096, v.Spec.Context), nil)
			}
		}},
	},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: normalizedSoftmax},
	keys:         expertKeys,
	mayUseWindow: true,
	build:        decoder{qkNorm: true}.build,
}

func requireExpertsInAllLayers(c *config) {
	if len(lookup[[]any](c, "mlp_only_layers", nil, "a list")) > 0 || c.size("decoder_sparse_step", 1) != 1 {
		c.fail(fmt.Errorf("layers without experts (mlp_only_layers, decoder_sparse_step) are %w: "+
			"llama.cpp loads no such Qwen3", ErrUnsupported))
	}
}
