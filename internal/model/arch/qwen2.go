package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// qwen2 is Llama with biases on Q, K and V. It covers Qwen1.5 to Qwen2.5.
var qwen2 = architecture{
	name: "qwen2",
	families: []family{
		{"qwen2", []string{"Qwen2ForCausalLM", "Qwen2Model"}, func(c *config, v *Conversion) {
			readQwen(c, v, 0)
			if s := v.Spec; s.Heads*s.HeadWidth != s.Width {
				c.fail(fmt.Errorf("%d heads of %d in a width of %d are %w: llama.cpp loads no such Qwen2",
					s.Heads, s.HeadWidth, s.Width, ErrUnsupported))
			}
		}},
	},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeHalves}},
	mayUseWindow: true,
	build:        decoder{inputBias: nn.OptionalBias}.build,
}

func readQwen(c *config, v *Conversion, headWidth int) {
	readDecoder(c, v, Spec{Vocabulary: 151936, FeedForward: 22016, Context: 32768, KVHeads: 32, HeadWidth: headWidth})
	if !c.flag("use_sliding_window", false) {
		return
	}
	firstSliding, kinds := c.number("max_window_layers", 28), c.texts("layer_types")
	sliding := make([]bool, min(v.Spec.Layers, maxLayers))
	for layer := range sliding {
		sliding[layer] = float64(layer) >= firstSliding
		if kinds != nil {
			sliding[layer] = layer < len(kinds) && kinds[layer] == "sliding_attention"
		}
	}
	if slices.Contains(sliding, true) {
		v.setWindow(c.nullableSize("sliding_window", 4096, v.Spec.Context), sliding)
	}
}
