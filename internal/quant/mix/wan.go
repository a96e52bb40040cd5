package mix

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// wan is the architecture of Wan's diffusion transformer. Its mixes are those of ComfyUI-GGUF's converter.
const wan = "wan"

// wanTypes are those that both ComfyUI-GGUF and stable-diffusion.cpp load.
var wanTypes = []gguf.Type{
	gguf.F32, gguf.F16, gguf.BF16, gguf.Q8_0, gguf.Q4_0, gguf.Q4_1, gguf.Q5_0, gguf.Q5_1,
	gguf.Q2_K, gguf.Q3_K, gguf.Q4_K, gguf.Q5_K, gguf.Q6_K, gguf.IQ4_NL, gguf.IQ4_XS,
}

var wanRules = map[string][]rule{
	"Q2_K":   {give(value, gguf.Q3_K)},
	"Q3_K_M": {give(value, gguf.Q4_K), give(value, gguf.Q5_K, first(2)), give(down, gguf.Q4_K)},
	"Q3_K_L": {give(value, gguf.Q5_K), give(down, gguf.Q5_K)},
	"Q4_K_S": {give(value, gguf.Q5_K, first(4)), give(down, gguf.Q5_K)},
	"Q4_K_M": {give(value, gguf.Q6_K), give(down, gguf.Q6_K)},
	"Q5_K_M": {give(value, gguf.Q6_K), give(down, gguf.Q6_K)},
	"Q4_0":   {give(down, gguf.Q4_1)},
	"Q5_0":   {give(down, gguf.Q5_1)},
}

// forWan returns the mix with Wan's rules in place of llama.cpp's.
func (m Mix) forWan(o Options) (Mix, error) {
	types := []gguf.Type{m.Base}
	for _, override := range o.Overrides {
		types = append(types, override.Type)
	}
	for _, t := range types {
		if !slices.Contains(wanTypes, t) {
			return m, fmt.Errorf("the loaders of Wan do not take %s: choose a legacy or K type, IQ4_NL or IQ4_XS", t)
		}
	}
	m.rules, m.alone = wanRules[m.Name], true
	return m, nil
}

func isWanBlockMatrix(t gguf.TensorInfo) bool {
	return strings.HasPrefix(t.Name, "blocks.") && !isWanFloat32(t)
}

// isWanFloat32 reports whether a tensor is a vector, a small matrix, a modulation or the patch embedding.
func isWanFloat32(t gguf.TensorInfo) bool { return len(t.Shape) != 2 || t.Elements() <= 1024 }

// keptInWan returns the type of a tensor that is not quantized. The time projection alone has 157 million
// weights, so those in F32 go to 16 bits.
func (m Mix) keptInWan(t gguf.TensorInfo) gguf.Type {
	switch {
	case isWanFloat32(t):
		return t.Type
	case m.Base.BlockSize() == 1:
		return m.Base
	case t.Type == gguf.F32:
		return gguf.F16
	}
	return t.Type
}
