package gputest

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/job"
)

// Only matrices of a real size fill a card, so that its kernels overlap and a race between them can show.
func TestAModelOfARealSizeKeepsItsBits(t *testing.T) {
	if target != "card" {
		t.Skip(`the stand-in would take hours: use "make gpu-check"`)
	}
	const prompt, decoded = 480, 120
	path, tokens := filepath.Join(t.TempDir(), "random.gguf"), randomTokens(prompt+decoded)
	must(bench.Run(t.Context(), bench.Options{
		Settings: job.Settings{Device: "cuda"}, Shape: "qwen3-0.6b", Type: "Q4_K_M", Save: path,
		Prompts: []int{0}, Decodes: []int{1},
	}))
	m := open(t, path, job.Settings{Device: "cuda"})
	swept, session, size := sweepLogits(t, m, tokens), must(m.NewSession(t.Context())), m.Spec.Vocabulary
	for end := prompt; end <= len(tokens); end++ {
		if !slices.Equal(must(session.Next(t.Context(), tokens[:end])), swept[(end-1)*size:][:size]) {
			t.Fatalf("the logits after %d tokens differ from the sweep's", end)
		}
	}
	// The least change in a sum rounds some later activations otherwise, and 28 layers add those up.
	agree(t, "the logits", swept, sweepLogits(t, open(t, path, job.Settings{Device: "cpu"}), tokens), 0.1)
}
