package engine

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestASessionThatKeepsOnlyItsWindowHasTheSameLogits(t *testing.T) {
	o := testmodel.Options{Architecture: "gemma3_text", Width: 32, Heads: 1, Context: 4096}
	m, tokens := open(t, testmodel.Write(t, o), 1), randomTokens(3200)
	want, s := sweepLogits(t, m, tokens, 0), must(m.NewSession(t.Context()))
	s.KeepOnlyWindow()
	for _, end := range []int{3199, 3200, 1300, 600, 700} {
		if !slices.Equal(must(s.Next(t.Context(), tokens[:end])), want[end-1]) {
			t.Errorf("the logits after %d tokens differ from the sweep's", end)
		}
		if end == 3200 && s.shed != (3199-rewindTokens-20)/64 {
			t.Errorf("%d pages have shed their window part", s.shed)
		}
	}
}

// Blocks on disk have the layers in order, wherever those lie in memory.
func TestASavedPageHasItsLayersInOrder(t *testing.T) {
	saved := func(window int) (data []byte) {
		m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "qwen2", Layers: 3, Config: map[string]any{
			"use_sliding_window": true, "sliding_window": window,
			"layer_types": []string{"sliding_attention", "full_attention", "sliding_attention"},
		}}), 1)
		if positions, _ := m.Window(); positions != window%1024 { // a window as long as the context is none
			t.Fatalf("the window is %d", positions)
		}
		s := must(m.NewSession(t.Context()))
		must(s.Next(t.Context(), randomTokens(64)))
		testenv.Must(t, s.pages[0].Save(func(own []byte) error {
			data = slices.Clone(own)
			return nil
		}))
		return data
	}
	if !slices.Equal(saved(100), saved(1024)) {
		t.Error("a page with a window part is saved otherwise than one without")
	}
}
