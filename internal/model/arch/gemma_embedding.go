package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// gemmaEmbedding is EmbeddingGemma: a Gemma 3 whose tokens see both ways, with two matrices after its pooling.
// Its config is Gemma 3's.
var gemmaEmbedding = architecture{
	name:  "gemma-embedding",
	fixed: Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Encoder: true, Pooling: Mean},
	keys: func(s *Spec, k keys) {
		gemma3Keys(s, k)
		if d := own[denseSteps](s); k.has("dense_2_feat_out", d.inner > 0) {
			k.exactly("dense_2_feat_in", s.Width)
			k.count("dense_2_feat_out", &d.inner, 0)
			k.exactly("dense_3_feat_in", d.inner)
			k.exactly("dense_3_feat_out", s.Width)
		}
	},
	build: func(m *nn.Model, s *Spec) {
		x := gemma3States(m, s)
		// The matrices have no bias and no activation, so each token can pass them before the pooling.
		if inner := own[denseSteps](s).inner; inner > 0 {
			x = m.Linear(x, "dense_2", "2_Dense.linear", inner, nn.Matrix{})
			x = m.Linear(x, "dense_3", "3_Dense.linear", s.Width, nn.Matrix{})
		}
		m.States(x)
	},
}

type denseSteps struct{ inner int }

// Dense is a step of sentence-transformers after the pooling, as its config.json describes it.
type Dense struct {
	// Path is its folder. Match knows its tensors by that and a dot.
	Path       string
	Inputs     int    `json:"in_features"`
	Outputs    int    `json:"out_features"`
	Bias       bool   `json:"bias"`
	Residual   bool   `json:"use_residual"`
	Activation string `json:"activation_function"`
}

// SetDense gives the model such steps. GGUF has a place only for EmbeddingGemma's two.
func (s *Spec) SetDense(steps []Dense) error {
	const identity = "torch.nn.modules.linear.Identity"
	inner := steps[0].Outputs
	if s.Architecture != gemmaEmbedding.name || len(steps) != 2 || inner < 1 || inner > maxSize ||
		steps[0] != (Dense{Path: "2_Dense", Inputs: s.Width, Outputs: inner, Activation: identity}) ||
		steps[1] != (Dense{Path: "3_Dense", Inputs: inner, Outputs: s.Width, Activation: identity}) {
		return fmt.Errorf(`a "Dense" step other than EmbeddingGemma's two is %w: `+
			"leaving it out would change the results", ErrUnsupported)
	}
	own[denseSteps](s).inner = inner
	return nil
}
