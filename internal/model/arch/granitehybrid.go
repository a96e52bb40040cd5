package arch

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/nn"
)

// graniteHybrid is Granite 4: Mamba-2 in most layers, with or without experts.
var graniteHybrid = architecture{
	name: "granitehybrid",
	families: []family{
		{"granitemoehybrid", []string{"GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"}, readGraniteHybrid},
	},
	fixed:     graniteMoE.fixed,
	layerKeys: []string{keyKVHeads},
	keys: func(s *Spec, k keys) {
		graniteMoEKeys(s, k)
		graniteRopeKey(s, k)
		stateSpaceKeys(s, k)
		k.layerSizes(keyKVHeads, s, s.KVHeads, &s.attends)
	},
	check: func(s *Spec) error {
		var err error
		if own[nn.StateSpace](s).Inner != 2*s.Width {
			err = fmt.Errorf("a mamba_expand other than 2 is %w: llama.cpp loads no such Granite", ErrUnsupported)
		}
		return cmp.Or(checkStateSpace(s), err)
	},
	build: func(m *nn.Model, s *Spec) {
		if s.Experts.Count > 0 {
			buildGraniteMoE(m, s)
		} else {
			buildDenseGranite(m, s)
		}
	},
}

func readGraniteHybrid(c *config, v *Conversion) {
	s := &v.Spec
	readGranite(c, v)
	c.requireText("normalization_function", "rmsnorm")
	c.requireText("position_embedding_type", "nope", "rope")
	g := own[graniteSettings](s)
	g.noRope = c.text("position_embedding_type", "") != "rope"

	shared := c.size("shared_intermediate_size", 1024)
	s.Experts.Count = c.count("num_local_experts", 8)
	if s.Experts.Count > 0 {
		s.Experts.Used, s.Experts.FeedForward = c.size("num_experts_per_tok", 2), s.FeedForward
		own[graniteSharedExpert](s).width = shared
	} else {
		s.FeedForward = shared
	}
	listed := readLayerTypes(c, s, "linear_attention", "mamba")
	if listed && !slices.Contains(s.attends, false) { // llama.cpp runs these as the older Granites
		s.attends, v.architecture = nil, &granite
		if s.Experts.Count > 0 {
			v.architecture = &graniteMoE
		}
		s.Architecture = v.architecture.name
		if s.Experts.Count > 0 && g.noRope {
			c.fail(fmt.Errorf("a Granite with experts, but neither Mamba nor RoPE, is %w", ErrUnsupported))
		}
		return
	}
	*own[nn.StateSpace](s) = nn.StateSpace{
		Heads: c.size("mamba_n_heads", 128), Inner: c.size("mamba_expand", 2) * s.Width,
		KeyHeads: c.size("mamba_n_groups", 1), KeyWidth: c.size("mamba_d_state", 256), Taps: c.size("mamba_d_conv", 4),
	}
	c.requireFlag("mamba_proj_bias", false)
	requireFreeStep(c, "time_step_limit")
}
