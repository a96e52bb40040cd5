package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// glm4MoE covers GLM-4.5 to 4.7. It has DeepSeek V3's experts and MTP head, and ordinary attention.
// GLM-4.7-Flash has latent attention too, and so is a deepseek2.
var glm4MoE = architecture{
	name:        "glm4moe",
	families:    []family{{"glm4_moe", []string{"Glm4MoeForCausalLM", "Glm4MoeModel"}, readGLM}},
	fixed:       Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: Experts{Router: graph.Router{Sigmoid: true}}},
	partialRope: true,
	draftTensor: draftInLayers,
	keys:        deepSeekExpertKeys,
	build:       buildGLM,
}

// glmSettings has what a GGUF shows only by its tensors.
type glmSettings struct{ lacksQKNorm, lacksBias bool }

func readGLM(c *config, v *Conversion) {
	v.ropeShare = 0.5
	readDecoder(c, v, Spec{
		Vocabulary: 151552, FeedForward: 10944, Layers: 46, Heads: 96, KVHeads: 8, Context: 131072, Epsilon: 1e-5,
	})
	*own[glmSettings](&v.Spec) = glmSettings{!c.flag("use_qk_norm", false), !c.flag("attention_bias", false)}
	readDeepSeekExperts(c, &v.Spec, Experts{
		Router: graph.Router{Count: 128, Used: 8, Scale: 1}, Shared: 1, FeedForward: 1408, DenseLayers: 1,
	})
	readSigmoidRouter(c, &v.Spec.Experts, 1, 1)
}

func readGLMLite(c *config, v *Conversion) {
	s := &v.Spec
	readDeepSeek(c, v, latent{queryRank: 768, keyWidth: 192, valueWidth: 256}, Spec{
		Vocabulary: 154880, Width: 2048, FeedForward: 10240, Layers: 47, Heads: 20, Context: 202752, Epsilon: 1e-5,
		Experts: Experts{Router: graph.Router{Count: 64, Used: 4, Scale: 1.8}, Shared: 1, FeedForward: 1536},
	})
	readSigmoidRouter(c, &s.Experts, 1, 1)
	v.leavesDraft, s.Experts.DenseLayers = false, 1
	if kinds := c.texts("mlp_layer_types"); kinds != nil {
		dense := slices.Index(kinds, "sparse")
		if dense < 0 || len(kinds) != s.Layers || slices.Contains(kinds[dense:], "dense") {
			c.fail(fmt.Errorf("mlp_layer_types are %w unless the dense layers come first", ErrUnsupported))
		}
		s.Experts.DenseLayers = max(dense, 0)
	}
}

func buildGLM(m *nn.Model, s *Spec) {
	g := own[glmSettings](s)
	buildWithDraft(m, s, func(b nn.Scope, h nn.Value) nn.Value {
		heads := s.heads(m, b.Index)
		heads.QKNorm = !g.lacksQKNorm && b.Has("attn_q_norm")
		if !g.lacksBias {
			heads.InputBias = nn.OptionalBias
		}
		h = h.Add(nn.Attention(b, b.RMSNorm(h, "attn_norm", "input_layernorm"), heads))
		x := b.RMSNorm(h, "post_attention_norm", "post_attention_layernorm")
		return h.Add(deepSeekFeedForward(b.In("mlp"), x, s))
	})
}
