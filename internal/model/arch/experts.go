package arch

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// Experts describes a mixture of experts, which a model lacks if Count is 0.
type Experts struct {
	graph.Router
	// Shared is the number of experts that every token goes through.
	Shared      int
	FeedForward int // of one expert
	DenseLayers int // the first ones, which have none
}

// normalizedSoftmax is the rule of Mixtral and Qwen.
var normalizedSoftmax = Experts{Router: graph.Router{Normalized: true, Scale: 1}}

func (e Experts) routed() nn.Experts { return nn.Experts{Router: e.Router, Width: e.FeedForward} }

// In reports whether a layer has experts.
func (e Experts) In(layer int) bool { return e.Count > 0 && layer >= e.DenseLayers }

func (e Experts) check() error {
	switch {
	case e.Count == 0:
	case e.Count > maxExperts || e.Shared > maxExperts:
		return fmt.Errorf("%d experts are past the limit of %d", max(e.Count, e.Shared), maxExperts)
	case e.Used < 1 || e.Used > e.Count || e.FeedForward < 1:
		return fmt.Errorf("a token cannot use %d of %d experts of width %d", e.Used, e.Count, e.FeedForward)
	case e.Groups > 1 && (e.Count%e.Groups != 0 || e.Count < 2*e.Groups || e.GroupsUsed > e.Groups ||
		e.GroupsUsed*e.Count/e.Groups < e.Used):
		return fmt.Errorf("a token cannot use %d of %d experts from %d of %d equal groups",
			e.Used, e.Count, e.GroupsUsed, e.Groups)
	}
	return nil
}

func expertKeys(s *Spec, k keys) {
	e := &s.Experts
	k.count(keyExperts, &e.Count, 0)
	k.count("expert_used_count", &e.Used, 0)
	k.count("expert_feed_forward_length", &e.FeedForward, s.FeedForward)
}

func expertWeightKeys(e *Experts, k keys) {
	k.amount("expert_weights_scale", &e.Scale, 1)
	k.flag("expert_weights_norm", &e.Normalized)
}

func expertGroupKeys(e *Experts, k keys) {
	if k.has("expert_group_count", e.Groups > 0) {
		k.count("expert_group_count", &e.Groups, 0)
		k.count("expert_group_used_count", &e.GroupsUsed, 0)
	}
}

const keyGating = "expert_gating_func"

func gatingKey(e *Experts, k keys) {
	const softmax, sigmoid = 1, 2
	gating := softmax
	if e.Sigmoid {
		gating = sigmoid
	}
	k.count(keyGating, &gating, softmax)
	e.Sigmoid = gating == sigmoid
}

// ListsExperts reports whether a tensor is a table of each token's experts, which holds integers.
func ListsExperts(name string) bool { return strings.HasSuffix(name, nn.ExpertTable) }
