// Package quantized reads the weights of quantized checkpoints: MLX, GPTQ, AWQ, bitsandbytes,
// compressed-tensors, FP8 and MXFP4. A weight gives its exact values, and where its integers fit a GGUF
// type, also blocks of that type.
package quantized

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// Scheme is how a checkpoint's config says that it is quantized. A config often outlives the
// quantization, as when a QLoRA is merged into floats, so Weights lets the tensors decide.
type Scheme struct {
	// Name is that of the method, or "" for floats.
	Name     string
	settings settings
	// variant is a layout of the method that zq does not read, or "".
	variant string
	// zeroOffset is what GPTQ's first version took off each zero point.
	zeroOffset int
}

// The names of the methods that zq reads.
const (
	mlx          = "mlx"
	gptq         = "gptq"
	awq          = "awq"
	bitsAndBytes = "bitsandbytes"
	compressed   = "compressed-tensors"
	fp8          = "fp8"
	mxfp4        = "mxfp4"
)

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
var SettingsFiles = map[string]string{"quantize_config.json": gptq, "quant_config.json": awq}

// Parse reads a decoded config.json. It refuses only a method that changes what the model computes
// even if every tensor is a float.
func Parse(config map[string]any) (Scheme, error) {
	c := settings(config)
	if q := c.object("quantization"); len(q) > 0 {
		return Scheme{Name: mlx, settings: q}, nil
	}
	q := c.object("quantization_config")
	if len(q) == 0 {
		q = c.object("text_config").object("quantization_config")
	}
	if len(q) == 0 {
		return Scheme{}, nil
	}
	s := Scheme{Name: cmp.Or(q.text("quant_method"), "an unnamed method"), settings: q}
	switch s.Name {
	case gptq:
		switch format := cmp.Or(q.text("checkpoint_format"), q.text("format"), gptq); format {
		case gptq:
			s.zeroOffset = 1
		case "gptq_v2":
		default:
			s.variant = format
		}
	case awq:
		if version := cmp.Or(q.text("version"), q.text("format"), "gemm"); version != "gemm" {
			s.variant = version
		}
	case "auto-round":
		s.Name = gptq
		packing := cmp.Or(q.text("packing_format"), q.text("backend"))
		if strings.Contains(packing, awq) {
			s.Name = awq
		} else if strings.Contains(packing, gptq) {
			s.zeroOffset = 1
		}
	case "fbgemm_fp8":
		s.Name = fp8
	case compressed:
		if len(q.object("transform_config").object("config_groups")) > 0 {
			s.variant = "with transforms"
			return s, s.refusal()
		}
	case "bitnet":
		if q.text("quantization_mode") == "online" {
			s.variant = "as it runs"
			return s, s.refusal()
		}
	}
	return s, nil
}

// Supported reports whether zq reads what the config describes. If it does not, only the tensors
// can tell whether the checkpoint opens.
func (s Scheme) Supported() bool { return s.Name == "" || readers[s.Name] != nil && s.variant == "" }

func (s Scheme) refusal() error {
	return fmt.Errorf("a checkpoint quantized by %.80q is not supported: "+
		"zq reads MLX, GPTQ, AWQ (GEMM), bitsandbytes, compressed-tensors, FP8 and MXFP4, "+
		"so start from one of those or from floats", strings.TrimSpace(s.Name+" "+s.variant))
}

// decide returns the scheme that the tensors are in: the config's, if they bear it out.
func (s Scheme) decide(tensors map[string]*checkpoint.Tensor) (Scheme, error) {
	found, example := methodOf(tensors)
	switch {
	case example == nil:
		return Scheme{}, nil
	case found == bitsAndBytes || found == mxfp4: // their tensors hold all the settings
		return Scheme{Name: found}, nil
	case !s.Supported():
		return s, s.refusal()
	case found == "" || found == s.Name:
		return s, nil
	case found == fp8 && s.Name == compressed:
		return s, nil
	case found == fp8:
		// The shapes do not give the size of a tile that is cut short, and only this one is in use.
		return Scheme{Name: found, settings: settings{"weight_block_size": []any{128.0, 128.0}}}, nil
	case found == awq || found == compressed:
		return Scheme{Name: found}, nil
	}
	// Neither GPTQ's version nor MLX's bits can be told from the tensors.
	return s, fmt.Errorf("%s: tensor %.120q is quantized by %s, but the config has no settings for that: "+
		"use the config that was saved with it", example.Path, example.Name, found)
}

// methodOf returns a quantized tensor, or nil if there is none, and the method whose layout the
// tensors have, or "" if it is none that zq knows.
func methodOf(tensors map[string]*checkpoint.Tensor) (method string, example *checkpoint.Tensor) {
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		t := tensors[name]
		if method := methodOfTensor(name, tensors); method != "" {
			return method, t
		}
		// Older models store positions as I64, and attention's mask as BOOL or U8.
		isBuffer := t.DType == "I64" || t.DType == "BOOL" || strings.HasSuffix(name, ".attn.bias")
		if example == nil && !isBuffer && !slices.Contains(floatNames, t.DType) {
			example = t
		}
	}
	return "", example
}

func methodOfTensor(name string, tensors map[string]*checkpoint.Tensor) string {
	t := tensors[name]
	module := name[:max(strings.LastIndex(name, "."), 0)]
	scales := tensors[module+".scales"]
	switch {
	case hasSuffix(name, nf4State, fp4State, int8Scale):
		return bitsAndBytes
	case t.DType == "U8" && hasSuffix(name, "_blocks") && tensors[strings.TrimSuffix(name, "blocks")+"scales"] != nil:
		return mxfp4
	case hasSuffix(name, ".weight_packed"):
		return compressed
	case hasSuffix(name, ".qweight") && is(t, 2, "I32") && is(scales, 2, floatNames...):
		// GPTQ packs along the inputs, and AWQ along the outputs.
		if t.Shape[1] == scales.Shape[1] {
			return gptq
		}
		return awq
	case t.DType == "U32" && scales != nil:
		return mlx
	case is(t, 0, "F8_E4M3", "F8_E5M2") && (tensors[name+"_scale"] != nil || tensors[name+"_scale_inv"] != nil):
		return fp8
	case is(t, 0, "F8_E4M3", "I8") && hasSuffix(name, ".weight") && tensors[module+deepSeekScale] != nil:
		return fp8
	case t.DType == "I8" && tensors[name+"_scale"] != nil:
		return compressed
	}
	return ""
}

func hasSuffix(name string, suffixes ...string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}
