package arch

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
)

// inertKeys are those of an architecture that change nothing where they are not read. They
// describe the model, repeat the shapes of tensors, or tune something that another key turns on.
var inertKeys = []string{
	keyVocabulary, "tensor_data_layout", "rope.scaling.finetuned",
	"attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
	"expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_used_count", "expert_group_used_count",
	keyOriginalContext, keyBetaFast, keyBetaSlow, keyTruncate,
	keySlidingRopeBase, "attention.temperature_length",
}

// impliedValues returns what the engine computes as if each key said, where that is not 0 or false.
func (s *Spec) impliedValues() map[string]any {
	scale := s.scoreScale(s.HeadWidth)
	for _, layer := range s.Graph.Layers {
		if layer.Attention != nil {
			scale = layer.Attention.Op.(graph.Attention).Scale
			break
		}
	}
	return map[string]any{
		"embedding_length_out":         s.Width,
		"attention.scale":              scale,
		"embedding_scale":              1,
		"residual_scale":               1,
		"logit_scale":                  1,
		"expert_group_count":           1,
		"expert_gating_func":           1, // softmax
		"expert_weights_scale":         1,
		"expert_weights_norm":          s.Experts.Normalized,
		"rope.scaling.yarn_ext_factor": 1,
		keyYaRNMagnitude:               1,
	}
}

// refuseUnapplied fails on a key that may change what the model computes, and that nothing has
// read. Any key of the architecture may, unless it is known not to.
func (s *Spec) refuseUnapplied(k *keyReader) error {
	implied := s.impliedValues()
	for _, key := range k.meta.Keys() {
		value, _ := k.meta.Get(key)
		name, own := strings.CutPrefix(key, k.prefix)
		neutral, known := implied[name]
		switch {
		case !own || k.applied[key] || slices.Contains(inertKeys, name):
		case known && fmt.Sprint(value) == fmt.Sprint(neutral):
		case reflect.ValueOf(value).IsZero() && neutral != true: // llama.cpp takes 0 for an absent key
		default:
			k.fail(fmt.Errorf(`key %.80s = %.40s is %w: zq would not apply it. `+
				`If it changes nothing, remove it with "zq edit --delete"`,
				key, fmt.Sprint(value), ErrUnsupported))
		}
	}
	return k.err
}
