package mix

import (
	"slices"

	"github.com/zenlm/zq/gguf"
)

// The runtime ds4 takes DeepSeek V4 only with certain types, which MOE_IQ2 gives it. These matrices are F16,
// and the rest follow the mix.
var halvesInDS4 = []string{"^token_embd.", "ffn_gate_inp.", "_fn.weight", "_compressor_", ".indexer."}

// servesDS4 reports whether the mix fixes all types of an architecture.
func (m Mix) servesDS4(architecture string) bool {
	return m.Name == expertsMix.Name && architecture == "deepseek4"
}

func isHalfInDS4(t gguf.TensorInfo) bool {
	return len(t.Shape) > 1 && slices.ContainsFunc(halvesInDS4, inName(t.Name))
}
