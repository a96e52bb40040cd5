package engine

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// The layers that share keys and values skip the tokens that nobody wants, which must leave each step its own.
func TestSharedKeysServeABatchWithUnwantedTokens(t *testing.T) {
	m, tokens := open(t, testmodel.Write(t, testmodel.Options{Architecture: "gemma4_text"}), 2), randomTokens(150)
	var steps []Step
	var want []float32
	for i, wanted := range []int{3, 0, 1, 40} {
		own := tokens[10*i:][:40+9*i]
		steps = append(steps, Step{Session: must(m.NewSession(t.Context())), Tokens: own, Wanted: wanted})
		want = append(want, slices.Concat(sweepLogits(t, m, own, 0)[len(own)-wanted:]...)...)
	}
	got := make([]float32, len(want))
	testenv.Must(t, m.Predict(t.Context(), steps, got))
	if !slices.Equal(got, want) {
		t.Error("the logits of a batch differ from each sequence's own")
	}
	// Two sliding layers have heads of 16, padded to 32, and one full layer has heads of 32.
	if got, want := m.PageBytes(), 3*64*2*(32+32)*4; got != want {
		t.Errorf("a page has %d bytes, want %d", got, want)
	}
}

func TestSublayersPassOnWhatTokensCarry(t *testing.T) {
	m, tokens := open(t, testmodel.Write(t, testmodel.Options{Architecture: "gemma4_text"}), 2), randomTokens(70)
	n, want := m.Native(), must(m.Sweep(t.Context(), [][]int32{tokens}, SweepOptions{}))[0]
	hidden := make([]float32, len(tokens)*n.HiddenWidth())
	testenv.Must(t, n.Embed(t.Context(), tokens, hidden))
	for layer := range m.Spec.Layers {
		block := must(n.LoadBlock(layer))
		for _, sublayer := range block.Sublayers {
			block.Complete(sublayer, hidden)
		}
	}
	if !slices.Equal(n.HeadInput(hidden), want) {
		t.Error("a sublayer at a time gives other states than a sweep")
	}
}
