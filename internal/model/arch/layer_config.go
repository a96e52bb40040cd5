package arch

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// This file reads the settings of a config that differ between sliding layers and those that see all positions.

// readSlidingLayers returns whether each layer slides. Without layer_types, all do but the last of every period.
func readSlidingLayers(c *config, s *Spec, period int) []bool {
	kinds := c.texts("layer_types")
	isOther := func(kind string) bool { return kind != "sliding_attention" && kind != "full_attention" }
	if kinds != nil && (len(kinds) != s.Layers || slices.ContainsFunc(kinds, isOther)) {
		c.reject("layer_types", fmt.Sprintf("sliding_attention or full_attention for each of %d layers", s.Layers))
		kinds = nil
	}
	return s.eachLayer(func(layer int) bool {
		if kinds == nil {
			return (layer+1)%period != 0
		}
		return kinds[layer] == "sliding_attention"
	})
}

type headSizes struct{ width, kvHeads int }

// readFullHeads returns the sizes in the layers that do not slide. transformers saves them in per_layer_config,
// and without that they are those given.
func readFullHeads(c *config, s *Spec, given headSizes) headSizes {
	if !c.has("per_layer_config") {
		return given
	}
	all, usual := c.object("per_layer_config"), headSizes{s.HeadWidth, s.KVHeads}
	sizes := slices.Repeat([]headSizes{usual}, len(s.Window.Layers))
	for _, key := range slices.Sorted(maps.Keys(all.values)) {
		layer, err := strconv.Atoi(key)
		own := all.object(key)
		if err != nil || layer < 0 || layer >= len(sizes) ||
			len(own.without("head_dim").without("num_key_value_heads").values) > 0 {
			c.fail(fmt.Errorf("%s%.20s is %w: a layer can have only its own head_dim and num_key_value_heads",
				all.path, key, ErrUnsupported))
			return given
		}
		sizes[layer] = headSizes{own.size("head_dim", usual.width), own.size("num_key_value_heads", usual.kvHeads)}
	}
	full := sizes[len(sizes)-1]
	for layer, slides := range s.Window.Layers {
		if slides && sizes[layer] != usual || !slides && sizes[layer] != full {
			c.fail(fmt.Errorf("%sper_layer_config is %w unless it gives all full_attention layers the same heads, "+
				"and leaves the others alone", c.path, ErrUnsupported))
		}
	}
	return full
}

// readProportionalRope reads Gemma 4's two ropes. In the layers that see all positions only the fastest pairs
// turn, and GGUF stops the rest with a huge factor.
func readProportionalRope(c *config, v *Conversion) {
	s, p := &v.Spec, c.object("rope_parameters")
	full, sliding, share := p.object("full_attention"), p.object("sliding_attention"), 0.25
	if c.has("rope_parameters") {
		share = full.positive("partial_rotary_factor", 1)
		s.Rope.Base = float32(required(full, "rope_theta"))
	} else {
		s.Rope.Base = 1e6
	}
	sliding.requireText("rope_type", "default")
	full.requireText("rope_type", "proportional")
	if share > 1 || full.positive("factor", 1) != 1 {
		c.fail(fmt.Errorf("a %sfactor other than 1, or a partial_rotary_factor above it, is %w",
			full.path, ErrUnsupported))
	}
	s.Rope.Width, s.Window.RopeBase = s.HeadWidth, float32(sliding.positive("rope_theta", defaultRopeBase))
	factors := slices.Repeat([]float32{1e30}, min(s.HeadWidth, maxHeadWidth)/2)
	for pair := range min(int(share*float64(s.HeadWidth))/2, len(factors)) {
		factors[pair] = 1
	}
	v.factors = map[string][]float32{ropeFactors: factors}
}
