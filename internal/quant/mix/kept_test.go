package mix

import (
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestTensorsThatLlamaQuantizeLeavesAloneAreCopied(t *testing.T) {
	m, err := Parse("Q4_0")
	testenv.Must(t, err)
	for _, c := range []struct {
		architecture, name string
		copied             bool
	}{
		{"new", "blk.0.engram_gate.weight", true},
		{"new", "blk.0.indexer.k_proj.weight", true},
		{"new", "a.conv1d.0.weight", true},
		{"new", "blk.0.extra.conv1d.weight", false},
		{"limite", "blk.0.attn_gate.weight", true},
		{"new", "blk.0.attn_gate.weight", false},
		{"metis16", "cont_in.weight", true},
		{"metis16", "blk.0.cont_in.weight", false},
	} {
		meta := &gguf.Metadata{}
		meta.Set("general.architecture", c.architecture)
		tensors := []gguf.TensorInfo{{Name: c.name, Type: gguf.F32, Shape: []int{256, 64}}}
		choices, err := m.Plan(meta, tensors, Options{})
		testenv.Must(t, err)
		if (choices[0].Type == gguf.F32) != c.copied {
			t.Errorf("%s of %s becomes %v", c.name, c.architecture, choices[0].Type)
		}
	}
}
