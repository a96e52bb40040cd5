package engine

import (
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestUnusualBlocksDoNotDependOnThreadsOrBatch(t *testing.T) {
	tokens := randomTokens(300)
	for _, architecture := range slices.Concat(testmodel.Unusual, testmodel.Recent) {
		dir := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		want, session := sweepLogits(t, open(t, dir, 1), tokens, 0), must(open(t, dir, 3).NewSession(t.Context()))
		for _, end := range []int{1, 2, 9, 40, 41, 270, 271, 300} {
			if !slices.Equal(must(session.Next(t.Context(), tokens[:end])), want[end-1]) {
				t.Errorf("%s: the logits after %d tokens differ from the sweep's", architecture, end)
			}
		}
		testenv.Must(t, session.model.Settle())
		end := 270
		if count := testing.AllocsPerRun(20, func() {
			end++
			must(session.Next(t.Context(), tokens[:end]))
		}); count > 0 && simd.Current() != simd.Go {
			t.Errorf("%s: a token makes %g allocations", architecture, count)
		}
	}
}

func TestAnEmbeddingsGradientIsItsSlope(t *testing.T) {
	const token, column, step = 300, 5, 0.01
	tokens := append(slices.DeleteFunc(randomTokens(40), func(id int32) bool { return id == token }), token)
	moved := func(by float32) *Model {
		edit := func(tensors map[string]*testmodel.Tensor) {
			tensors["embeddings.word_embeddings.weight"].Values[token*64+column] += by
		}
		return open(t, testmodel.Write(t, testmodel.Options{Architecture: "bert", Edit: edit}), 2)
	}
	loss := func(m *Model) float64 {
		embedding := must(must(m.NewSession(t.Context())).Summarize(t.Context(), tokens))
		return float64(simd.Dot(embedding, projection(0, 0, 64)))
	}
	var got float32
	options := BackwardOptions{Gradient: func(_ int, _ string, g []float32) {
		got = g[len(g)-64+column] // the embedding comes last
	}}
	must(moved(0).Native().Backward(t.Context(), [][]int32{tokens}, options))
	if want := (loss(moved(step)) - loss(moved(-step))) / (2 * step); math.Abs(want) < 1e-3 || !near(got, want, 0.02) {
		t.Errorf("the gradient is %g, and the slope %g", got, want)
	}
}
