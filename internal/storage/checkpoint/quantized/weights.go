package quantized

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Weight is a tensor of the model as it would be stored in floats.
type Weight struct {
	// Shape is in PyTorch's order.
	Shape []int
	// Spare marks a bias that the quantizer added, which is all zeros.
	Spare bool
	// Remote says that it has not been downloaded.
	Remote bool
	// Open fails for a tensor that holds no values that zq reads.
	Open func() (lazytensor.Matrix, error)
}

// module is the stored tensors whose names begin alike.
type module struct {
	Scheme
	prefix string
	left   map[string]*checkpoint.Tensor // all that no weight has taken yet
	taken  map[string]*checkpoint.Tensor
}

// take returns one of the module's tensors, or nil.
func (m module) take(suffix string) *checkpoint.Tensor {
	t := m.left[m.prefix+suffix]
	if t != nil {
		delete(m.left, m.prefix+suffix)
		m.taken[suffix] = t
	}
	return t
}

// reader makes a weight of the module that has a tensor whose name ends in suffix.
type reader struct {
	suffix, weight string
	read           func(module) (Weight, error)
}

var readers = map[string][]reader{
	mlx:  {{".scales", ".weight", inGroups(readMLX)}},
	gptq: {{".qweight", ".weight", inGroups(readGPTQ)}},
	awq:  {{".qweight", ".weight", inGroups(readAWQ)}},
	bitsAndBytes: {
		{nf4State, "", readFourBit}, {fp4State, "", readFourBit}, {int8Scale, ".weight", inGroups(readInt8)},
	},
	compressed: {{".weight_packed", ".weight", inGroups(readPacked)}, {"_scale", "", inGroups(readScaled)}},
	mxfp4:      {{"_blocks", ".weight", inGroups(readMXFP4)}},
	fp8: {
		{"_scale_inv", "", inGroups(readScaled)}, {"_scale", "", inGroups(readScaled)},
		{deepSeekScale, ".weight", inGroups(readDeepSeek)},
	},
}

// inGroups adapts the reader of a layout whose rows fall into groups.
func inGroups(read func(module) (*packed, error)) func(module) (Weight, error) {
	return func(m module) (Weight, error) {
		p, err := read(m)
		if err != nil {
			return Weight{}, err
		}
		return Weight{Shape: p.shape, Open: p.matrix}, p.check()
	}
}

// activationScales say how a runtime rounds activations and its cache, which GGUF does its own way.
var activationScales = []string{
	".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", ".output_scale", ".activation_scale",
	".q_scale", ".k_scale", ".v_scale", ".kv_scale",
}

// Weights returns a checkpoint's weights by name, and the method that they are in fact quantized
// by, which is "" for floats.
func (s Scheme) Weights(tensors map[string]*checkpoint.Tensor) (weights map[string]Weight, method string, err error) {
	err = guardOf(maps.Values(tensors)).read(func() (err error) {
		weights, method, err = s.weights(tensors)
		return err
	})
	return weights, method, err
}

func (s Scheme) weights(tensors map[string]*checkpoint.Tensor) (weights map[string]Weight, method string, err error) {
	actual, err := s.decide(tensors)
	if err != nil {
		return nil, "", err
	}
	left := maps.Clone(tensors)
	if s.Name != "" || actual.Name != "" {
		maps.DeleteFunc(left, func(name string, _ *checkpoint.Tensor) bool {
			return hasSuffix(name, activationScales...)
		})
	}
	weights, err = actual.takeQuantized(left)
	if err != nil {
		return nil, "", err
	}
	for _, name := range slices.Sorted(maps.Keys(left)) {
		t := left[name]
		if _, twice := weights[name]; twice {
			return nil, "", fmt.Errorf("%s has %.120q both quantized and whole: remove one", t.Path, name)
		}
		if t.DType == "U8" && strings.HasSuffix(name, ".weight") {
			return nil, "", fmt.Errorf("%s: tensor %.120q is packed, but its scales were not saved with it: "+
				"save the model again with save_pretrained, or start from floats", t.Path, name)
		}
		spare := s.Name == gptq && strings.HasSuffix(name, ".bias") && !slices.ContainsFunc(t.Data, isNotZero)
		weights[name] = Weight{Shape: t.Shape, Open: t.Matrix, Remote: t.Data == nil, Spare: spare}
	}
	return weights, actual.Name, nil
}

// takeQuantized returns the scheme's weights, and removes their tensors from left.
func (s Scheme) takeQuantized(left map[string]*checkpoint.Tensor) (map[string]Weight, error) {
	weights := map[string]Weight{}
	for _, r := range readers[s.Name] {
		for _, name := range slices.Sorted(maps.Keys(left)) {
			prefix, found := strings.CutSuffix(name, r.suffix)
			marker := left[name]
			if !found || marker == nil || isStreamScale(name) {
				continue
			}
			m := module{s, prefix, left, map[string]*checkpoint.Tensor{}}
			w, err := r.read(m)
			if err != nil {
				return nil, fmt.Errorf("%s: the %s tensors of %.120q %w: "+
					"use the config that was saved with them, or quantize again",
					marker.Path, s.Name, prefix, err)
			}
			w.Remote = marker.Data == nil
			w.Open = guardOf(maps.Values(m.taken)).opener(w.Open)
			weights[prefix+r.weight] = w
		}
	}
	return weights, nil
}
