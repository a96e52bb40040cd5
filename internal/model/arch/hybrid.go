package arch

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/model/nn"
)

// This file has what the hybrids share: models with attention in some layers, and a recurrent state in others.

const (
	keyDraftLayers = "nextn_predict_layers"
	keyRopeSwitch  = "rope.scaling.finetuned" // llama.cpp turns RoPE off with it in Granite's line
	keySharedWidth = "expert_shared_feed_forward_length"

	maxTaps, maxStateWidth = 64, 1 << 12
	// maxState is the most numbers in one layer's state. The largest released models have a thirtieth of it.
	maxState = 1 << 26
)

// Attends reports whether a layer has attention. That of an MTP head has.
func (s *Spec) Attends(layer int) bool { return layer >= len(s.attends) || s.attends[layer] }

// readLayerTypes reads which layers have attention. recurrent are the names of the other kind.
// It reports false if the config has no such list.
func readLayerTypes(c *config, s *Spec, recurrent ...string) bool {
	kinds := c.texts("layer_types")
	if kinds != nil && len(kinds) != s.Layers {
		c.reject("layer_types", fmt.Sprintf("a list with the kind of each of %d layers", s.Layers))
	}
	for _, kind := range kinds {
		attends := kind == "full_attention" || kind == "attention"
		if !attends && !slices.Contains(recurrent, kind) {
			c.fail(fmt.Errorf("the layer type %.60q is %w: this architecture has full_attention and %s",
				kind, ErrUnsupported, recurrent[0]))
		}
		s.attends = append(s.attends, attends)
	}
	return kinds != nil
}

// eachLayer returns whether something holds for each of the layers. Too many are refused later.
func (s *Spec) eachLayer(holds func(layer int) bool) []bool {
	all := make([]bool, min(s.Layers, maxLayers))
	for layer := range all {
		all[layer] = holds(layer)
	}
	return all
}

func checkHybrid(s *Spec) error {
	if !slices.Contains(s.attends, true) || !slices.Contains(s.attends, false) {
		return fmt.Errorf("a %s model whose layers all have attention, or none, is %w", s.Architecture, ErrUnsupported)
	}
	return nil
}

var stateSpaceKeyNames = []string{
	"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size",
}

func stateSpaceKeys(s *Spec, k keys) {
	z := own[nn.StateSpace](s)
	for i, size := range []*int{&z.Taps, &z.KeyWidth, &z.KeyHeads, &z.Heads, &z.Inner} {
		k.count(stateSpaceKeyNames[i], size, 0)
	}
}

func checkTaps(taps int) error {
	if taps < 2 || taps > maxTaps {
		return fmt.Errorf("a convolution of %d tokens is outside the limits of 2 and %d", taps, maxTaps)
	}
	return nil
}

func checkStateSpace(s *Spec) error {
	z := own[nn.StateSpace](s)
	switch {
	case min(z.Heads, z.KeyHeads, z.KeyWidth, z.Inner) < 1 || z.Heads%z.KeyHeads != 0 || z.Inner%z.Heads != 0:
		return fmt.Errorf("a recurrent layer cannot share out %d values among %d heads with %d keys of width %d",
			z.Inner, z.Heads, z.KeyHeads, z.KeyWidth)
	case z.Heads > maxHeads || max(z.KeyWidth, z.Inner/z.Heads) > maxStateWidth || z.Inner*z.KeyWidth > maxState:
		return fmt.Errorf("%d recurrent heads of %d by %d are past the limits of %d heads, a width of %d "+
			"and %d numbers in all", z.Heads, z.KeyWidth, z.Inner/z.Heads, maxHeads, maxStateWidth, maxState)
	}
	return cmp.Or(checkTaps(z.Taps), checkHybrid(s))
}

// requireFreeStep refuses limits on Mamba's step. Infinity is written bare, in an object, or as a huge number.
func requireFreeStep(c *config, key string) {
	limits := lookup(c, key, []any{0.0, math.Inf(1)}, "a list")
	free := len(limits) == 2 && limits[0] == 0.0
	if free {
		wrapped, _ := limits[1].(map[string]any)
		upper, _ := limits[1].(float64)
		free = upper >= math.MaxFloat32 || wrapped["__float__"] == "Infinity"
	}
	if !free {
		c.fail(fmt.Errorf("a %s%s other than 0 to infinity is %w: GGUF cannot express it", c.path, key, ErrUnsupported))
	}
}
