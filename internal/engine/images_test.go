package engine

import (
	"context"
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/softtoken/softtest"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// withImage returns a text around an image, whose rows are moved by a step along stretch.
func withImage(t *testing.T, m *Model, grid softtoken.Grid, step float64) []int32 {
	rows := make([]float32, grid.Tokens()*m.Spec.Width)
	for i := range rows {
		rows[i] = float32(math.Cos(float64(i*i)/7) + step*stretch(i))
	}
	image := softtest.Image(t, grid, true, func(context.Context) ([]float32, error) { return rows, nil })
	return slices.Concat(randomTokens(5), image, randomTokens(8))
}

func eachThatPlacesImages(t *testing.T, test func(t *testing.T, m *Model)) {
	for _, architecture := range testmodel.PlacingImages {
		m := open(t, testmodel.Write(t, testmodel.Options{Architecture: architecture}), 2)
		t.Run(architecture, func(t *testing.T) { test(t, m) })
	}
}

func TestAnImageGivesTheSameLogitsHoweverItIsCut(t *testing.T) {
	eachThatPlacesImages(t, func(t *testing.T, m *Model) {
		// The second image lies across the end of a step.
		grid := softtoken.Grid{Rows: 15, Columns: 20}
		tokens := slices.Concat(withImage(t, m, grid, 0), withImage(t, m, grid, 1))
		want := sweepLogits(t, m, tokens, len(tokens)-1)[0]
		s := must(m.NewSession(t.Context()))
		for _, kept := range []int{0, 400, 100} {
			s.Truncate(kept)
			if !slices.Equal(must(s.Next(t.Context(), tokens)), want) {
				t.Errorf("from token %d on, the logits differ", kept)
			}
		}
		s.Clear()
		_, err := m.Advance(t.Context(), Step{Session: s, Tokens: tokens[:50]})
		testenv.WantError(t, err, "ends within an image")
	})
}

func TestTheGradientAtAnImageIsTheSlopeOfTheLoss(t *testing.T) {
	eachThatPlacesImages(t, func(t *testing.T, m *Model) {
		if m.Spec.Experts.Count > 0 || m.Spec.Graph.Carried > 0 {
			t.Skip("a step may change the routing, and the tokens' own tables take none")
		}
		const step, label = 2e-3, 3
		grid := softtoken.Grid{Rows: 6, Columns: 7}
		afterImage := 5 + grid.Tokens()
		var want, got float64
		for _, sign := range []float64{-1, 1} {
			for _, logits := range sweepLogits(t, m, withImage(t, m, grid, sign*step), afterImage) {
				wide := make([]float64, len(logits))
				for i, logit := range logits {
					wide[i] = float64(logit)
				}
				want -= math.Log(softmax(wide)[label]) / (2 * sign * step)
			}
		}
		tokens := withImage(t, m, grid, 0)
		must(m.Native().Backward(t.Context(), [][]int32{tokens}, BackwardOptions{
			Labels: [][]int32{slices.Repeat([]int32{label}, len(tokens))}, From: 5,
			Gradient: func(_ int, name string, g []float32) {
				for i := 0; name == arch.Embedding && i < grid.Tokens()*m.Spec.Width; i++ {
					got += float64(g[5*m.Spec.Width+i]) * stretch(i)
				}
			},
		}))
		if m.Spec.Architecture != "qwen35" { // the gradient is that before the embedding's scale
			got /= math.Sqrt(float64(m.Spec.Width))
		}
		if !near(float32(got), want, 0.02) {
			t.Errorf("the slope is %v, and the gradients give %v", want, got)
		}
	})
}
