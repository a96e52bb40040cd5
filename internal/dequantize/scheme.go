// Package dequantize reads the weights of quantized checkpoints: MLX, GPTQ, AWQ,
// compressed-tensors and FP8. A weight gives its exact values, and where its integers
// fit a GGUF type, also blocks of that type. It imports gguf, block, checkpoint, rows and simd.
package dequantize

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/checkpoint"
	"github.com/zenlm/zq/internal/rows"
)

// Scheme is how a checkpoint is quantized.
type Scheme struct {
	// Name is "mlx", "gptq", "awq", "compressed-tensors" or "fp8", or "" for floats.
	Name     string
	settings settings
	// zeroOffset is what GPTQ's first version took off each zero point.
	zeroOffset int
}

// settings is a JSON object, in which a value of the wrong type counts as absent. What
// matters is checked against the tensors' shapes.
type settings map[string]any

func (s settings) object(key string) settings {
	object, _ := s[key].(map[string]any)
	return object
}

func (s settings) text(key string) string {
	text, _ := s[key].(string)
	return strings.ToLower(text)
}

func whole(value any) int {
	number, _ := value.(float64)
	return int(min(max(number, 0), 1<<30))
}

// SettingsFiles maps the files in which older checkpoints keep their settings to the method.
var SettingsFiles = map[string]string{"quantize_config.json": "gptq", "quant_config.json": "awq"}

// Parse reads a decoded config.json.
func Parse(config map[string]any) (Scheme, error) {
	c := settings(config)
	if mlx := c.object("quantization"); len(mlx) > 0 {
		return Scheme{Name: "mlx", settings: mlx}, nil
	}
	q := c.object("quantization_config")
	if len(q) == 0 {
		if q = c.object("text_config").object("quantization_config"); len(q) == 0 {
			return Scheme{}, nil
		}
	}
	s, variant := Scheme{Name: q.text("quant_method"), settings: q}, ""
	switch s.Name {
	case "gptq":
		if variant = cmp.Or(q.text("checkpoint_format"), q.text("format"), "gptq"); variant == "gptq" {
			s.zeroOffset = 1
		}
		variant = strings.TrimSuffix(variant, "_v2")
	case "awq":
		variant = cmp.Or(q.text("version"), q.text("format"), "gemm")
	case "auto-round":
		packing := cmp.Or(q.text("packing_format"), q.text("backend"))
		if s.Name = "gptq"; strings.Contains(packing, "awq") {
			s.Name = "awq"
		} else if strings.Contains(packing, "gptq") {
			s.zeroOffset = 1
		}
	case "compressed-tensors":
		if len(q.object("transform_config").object("config_groups")) > 0 {
			variant = "with transforms"
		}
	case "fp8", "fbgemm_fp8":
		s.Name = "fp8"
	default:
		variant = "?"
	}
	if !slices.Contains([]string{"", "gptq", "gemm"}, variant) {
		return s, fmt.Errorf("a checkpoint quantized by %.80q is not supported: zq reads MLX, GPTQ, AWQ (GEMM), compressed-tensors and FP8, so start from one of those or from floats",
			strings.Trim(cmp.Or(s.Name, "an unnamed method")+" "+variant, " ?"))
	}
	return s, nil
}

// Weight is a tensor of the model as it would be stored in floats.
type Weight struct {
	// Shape is in PyTorch's order.
	Shape []int
	// Spare marks a bias that the quantizer added, which is all zeros.
	Spare bool
	// Remote says that it has not been downloaded.
	Remote bool
	// Open fails for a tensor that holds no values that zq reads.
	Open func() (rows.Matrix, error)
}

// module is the stored tensors whose names begin alike.
type module struct {
	Scheme
	prefix string
	left   map[string]*checkpoint.Tensor // all that no weight has taken yet
}

// take returns one of the module's tensors, or nil.
func (m module) take(suffix string) *checkpoint.Tensor {
	t := m.left[m.prefix+suffix]
	delete(m.left, m.prefix+suffix)
	return t
}

// reader makes a weight of the module that has a tensor whose name ends in suffix.
type reader struct {
	suffix, weight string
	read           func(module) (*packed, error)
}

var readers = map[string][]reader{
	"mlx":                {{".scales", ".weight", readMLX}},
	"gptq":               {{".qweight", ".weight", readGPTQ}},
	"awq":                {{".qweight", ".weight", readAWQ}},
	"compressed-tensors": {{".weight_packed", ".weight", readPacked}, {"_scale", "", readScaled}},
	"fp8":                {{"_scale_inv", "", readScaled}, {"_scale", "", readScaled}},
}

// activationScales say how a runtime rounds activations and its cache, which GGUF does its own way.
var activationScales = []string{
	".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", ".output_scale", ".activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale",
}

// Weights returns a checkpoint's weights by name.
func (s Scheme) Weights(tensors map[string]*checkpoint.Tensor) (map[string]Weight, error) {
	left, weights := maps.Clone(tensors), map[string]Weight{}
	maps.DeleteFunc(left, func(name string, _ *checkpoint.Tensor) bool {
		return s.Name != "" && slices.ContainsFunc(activationScales, func(end string) bool { return strings.HasSuffix(name, end) })
	})
	for _, r := range readers[s.Name] {
		for _, name := range slices.Sorted(maps.Keys(left)) {
			prefix, found := strings.CutSuffix(name, r.suffix)
			if !found || left[name] == nil {
				continue
			}
			p, err := r.read(module{s, prefix, left})
			if err == nil {
				err = p.check()
			}
			if err != nil {
				return nil, fmt.Errorf("%s: the %s tensors of %.120q %w: use the config that was saved with them, or quantize again", tensors[name].Path, s.Name, prefix, err)
			}
			weights[prefix+r.weight] = Weight{Shape: p.shape, Open: p.matrix, Remote: tensors[name].Data == nil}
		}
	}
	for name, t := range left {
		if _, twice := weights[name]; twice {
			return nil, fmt.Errorf("%s has %.120q both quantized and whole: remove one", t.Path, name)
		}
		zeros := t.Data == nil || !slices.ContainsFunc(t.Data[:min(len(t.Data), 1<<22)], func(b byte) bool { return b != 0 })
		weights[name] = Weight{Shape: t.Shape, Open: t.Matrix, Remote: t.Data == nil, Spare: s.Name == "gptq" && strings.HasSuffix(name, ".bias") && zeros}
	}
	return weights, nil
}
