package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/nn"
)

// This file has what GLM took from DeepSeek: its experts, and an MTP head that is stored as one more layer.

const draftInLayers = "layers.%d.eh_proj.weight"

func readDeepSeekExperts(c *config, s *Spec, usual Experts) {
	e := &s.Experts
	e.Count = c.size("n_routed_experts", usual.Count)
	e.Used = c.size("num_experts_per_tok", usual.Used)
	e.Shared = c.size("n_shared_experts", usual.Shared)
	e.FeedForward = c.size("moe_intermediate_size", usual.FeedForward)
	e.DenseLayers = c.count("first_k_dense_replace", usual.DenseLayers)
	e.Scale = float32(c.positive("routed_scaling_factor", float64(usual.Scale)))
	if c.size("moe_layer_freq", 1) != 1 {
		c.fail(fmt.Errorf("a moe_layer_freq other than 1 is %w", ErrUnsupported))
	}
}

func readSigmoidRouter(c *config, e *Experts, groups, groupsUsed int) {
	c.requireText("scoring_func", "sigmoid")
	e.Sigmoid, e.Normalized = true, c.flag("norm_topk_prob", true)
	e.Groups, e.GroupsUsed = c.size("n_group", groups), c.size("topk_group", groupsUsed)
}

func deepSeekExpertKeys(s *Spec, k keys) {
	e := &s.Experts
	expertKeys(s, k)
	k.count("expert_shared_count", &e.Shared, 0)
	k.count("leading_dense_block_count", &e.DenseLayers, 0)
	expertWeightKeys(e, k)
	if k.has(keyGating, true) {
		gatingKey(e, k)
	}
	expertGroupKeys(e, k)
}

func deepSeekFeedForward(b nn.Scope, x nn.Value, s *Spec) nn.Value {
	e := s.Experts
	if !e.In(b.Index) {
		return nn.GLU(b, x, nn.FeedForward{Width: s.FeedForward})
	}
	experts := e.routed()
	experts.ScoreBias = "gate.e_score_correction_bias"
	routed := nn.MoE(b, x, experts)
	if e.Shared == 0 {
		return routed
	}
	shared := nn.GLU(b.In("shared_experts"), x, nn.FeedForward{Width: e.Shared * e.FeedForward, Suffix: "_shexp"})
	return shared.Add(routed)
}

func buildWithDraft(m *nn.Model, s *Spec, layer func(b nn.Scope, h nn.Value) nn.Value) {
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		h = layer(b, h)
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
	if s.DraftLayers == 0 {
		return
	}
	own := fmt.Sprint("model.layers.", s.Layers)
	m.Draft(nn.DraftModules{
		EmbeddingNorm: own + ".enorm", StateNorm: own + ".hnorm", Projection: own + ".eh_proj",
		FinalNorm: own + ".shared_head.norm",
	}, func(b nn.Scope, h nn.Value) nn.Value {
		b = b.In(own)
		// Some checkpoints repeat the embedding and the head here.
		b.Unused("nextn.embed_tokens", "embed_tokens", s.Width, s.Vocabulary)
		b.Unused("nextn.shared_head_head", "shared_head.head", s.Width, s.Vocabulary)
		return layer(b, h)
	})
}
