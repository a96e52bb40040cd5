package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// graniteMoE is Granite with experts in every layer, and in some models a shared one beside them.
var graniteMoE = architecture{
	name: "granitemoe",
	families: []family{
		{"granitemoe", []string{"GraniteMoeForCausalLM", "GraniteMoeModel"}, readGraniteMoE},
		{"granitemoeshared", []string{"GraniteMoeSharedForCausalLM", "GraniteMoeSharedModel"}, readGraniteMoE},
	},
	fixed: Spec{Rope: graph.Rope{Kind: graph.RopeAdjacent}, Experts: normalizedSoftmax, factors: []string{ropeFactors}},
	keys:  graniteMoEKeys,
	check: func(s *Spec) error {
		if s.Experts.Count == 0 {
			return fmt.Errorf("a granitemoe model without experts is %w", ErrUnsupported)
		}
		return nil
	},
	build: buildGraniteMoE,
}

type graniteSharedExpert struct{ width int }

func graniteMoEKeys(s *Spec, k keys) {
	graniteKeys(s, k)
	expertKeys(s, k)
	if shared := own[graniteSharedExpert](s); k.has(keySharedWidth, shared.width > 0) {
		k.count(keySharedWidth, &shared.width, 0)
	}
}

func readGraniteMoE(c *config, v *Conversion) {
	readGranite(c, v)
	s := &v.Spec
	s.Experts.Count, s.Experts.Used = c.size("num_local_experts", 8), c.size("num_experts_per_tok", 2)
	s.Experts.FeedForward = s.FeedForward
	own[graniteSharedExpert](s).width = c.count("shared_intermediate_size", 0)
}

func buildGraniteMoE(m *nn.Model, s *Spec) {
	experts := s.Experts.routed()
	experts.RouterModule = "router.layer|router"
	experts.GateUp, experts.Down = "input_linear.weight", "output_linear.weight"
	shared := nn.FeedForward{
		Width: own[graniteSharedExpert](s).width, Suffix: "_shexp", GateUp: "input_linear", Down: "output_linear",
	}
	buildGranite(m, s, func(b nn.Scope, x nn.Value) nn.Value {
		routed := nn.MoE(b.In("block_sparse_moe"), x, experts)
		if shared.Width == 0 {
			return routed
		}
		return routed.Add(nn.GLU(b.In("shared_mlp"), x, shared))
	})
}
