package hub

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestTagsSelectOneModel(t *testing.T) {
	files := []string{
		"README.md", "mmproj-F16.gguf", "m-F16.gguf", "m.Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf",
		"Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf",
	}
	for tag, want := range map[string][]string{
		"": {"m.Q4_K_M.gguf"}, "f16": {"m-F16.gguf"}, "Q2_K_XL": {"m-UD-Q2_K_XL.gguf"}, "m-F16.gguf": {"m-F16.gguf"},
		"q8_0": {"Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"},
	} {
		if got, err := SelectGGUF("o/m", files, tag); !slices.Equal(got, want) {
			t.Errorf(":%s selects %q (%v), want %q", tag, got, err, want)
		}
	}
	_, err := SelectGGUF("o/m", files, "Q4_K")
	testenv.WantError(t, err, "Q8_0, F16, UD-Q2_K_XL, Q4_K_M")
}
