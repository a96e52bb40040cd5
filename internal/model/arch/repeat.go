package arch

import (
	"fmt"
)

// CanRepeat returns an error unless a model with the same keys, whose layers are copies of the
// given ones, computes in each what the original does. Many keys go by a layer's place.
func (s *Spec) CanRepeat(origins []int) error {
	a, err := findArchitecture(s.Architecture)
	if err != nil {
		return err
	}
	if s.Window.Layers != nil || len(origins) > maxLayers {
		return fmt.Errorf("it is %w for more than %d layers, or with a list of sliding ones", ErrUnsupported, maxLayers)
	}
	if s.attends != nil || s.Architecture == deepSeek4.name {
		return fmt.Errorf("it is %w for a model whose keys list the kinds of its layers", ErrUnsupported)
	}
	longer := *s
	longer.Layers = len(origins)
	before, after := a.model(s, hasAll).Graph().Layers, a.model(&longer, hasAll).Graph().Layers
	for layer, origin := range origins {
		if origin >= s.Layers {
			return fmt.Errorf("it names layer %d of %d", origin, s.Layers)
		}
		if after[layer].Signature() != before[origin].Signature() {
			return fmt.Errorf("it puts layer %d where GGUF has one of another kind", origin)
		}
	}
	return nil
}
