package synthetic

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func TestShapesHaveThePublishedParameters(t *testing.T) {
	for name, want := range map[string]int64{
		"Qwen3-0.6B": 596_049_920, "qwen3-4b": 4_022_468_096, "llama3-8b": 8_030_261_248,
		"qwen3.5-0.8b": 752_393_024, "qwen3.5-4b": 4_205_751_296,
	} {
		s, err := Parse(name)
		testenv.Must(t, err)
		var count int64
		for _, tensor := range s.tensors() {
			count += tensor.Elements()
		}
		if count != want {
			t.Errorf("%s has %d parameters, want %d", name, count, want)
		}
	}
	_, err := Parse("qwen3")
	testenv.WantError(t, err, `"qwen3"`, "llama3-8b")
}

func TestRandomModelsRun(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen3"} {
		for _, name := range []string{"Q4_K_M", "IQ2_XXS", "F16"} {
			s := Shape{
				architecture: architecture, width: 256, layers: 1, heads: 2, kvHeads: 1,
				feedForward: 256, vocabulary: 100, context: 64,
			}
			types, err := mix.Parse(name)
			testenv.Must(t, err)
			path := filepath.Join(t.TempDir(), "random.gguf")
			testenv.Must(t, s.Write(t.Context(), path, types, nil))
			m, err := engine.Open(t.Context(), path, job.Settings{})
			testenv.Must(t, err)
			session, err := m.NewSession(t.Context())
			testenv.Must(t, err)
			logits, err := session.Next(t.Context(), []int32{1, 99, 5})
			if spread := slices.Max(logits) - slices.Min(logits); err != nil || !(spread > 0.1 && spread < 100) {
				t.Errorf("%s at %s: the logits span %g (%v)", architecture, name, spread, err)
			}
			m.Close()
		}
	}
}

func TestEachShapeFromAConfigIsAWholeModel(t *testing.T) {
	types, err := mix.Parse("Q4_K_M")
	testenv.Must(t, err)
	for name := range configs {
		s, err := Parse(name)
		testenv.Must(t, err)
		if _, err := arch.Read(s.metadata(types), s.tensors()); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
