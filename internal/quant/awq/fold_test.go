package awq

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// outputs returns logits, or an encoder's embedding.
func outputs(t *testing.T, src *source.Model) []float32 {
	t.Helper()
	m, err := engine.New(t.Context(), src, job.Settings{Threads: 1})
	testenv.Must(t, err)
	defer m.Close()
	session, err := m.NewSession(t.Context())
	testenv.Must(t, err)
	run := session.Next
	if m.HeadName() == "" {
		run = session.Summarize
	}
	out, err := run(t.Context(), []int32{5, 80, 99, 300, 7, 7, 41})
	testenv.Must(t, err)
	return out
}

func TestOnlyInputsThatStandOutAreTamed(t *testing.T) {
	s := site{graph.Fold{Output: func(column int) int { return column }}}
	scales := s.tamed([]float32{0, 0.01, 1, 1, 1, 1, 3.9, 20 * 20, 100 * 100, 1e30})
	for column, want := range []float64{1, 1, 1, 1, 1, 1, 1, math.Pow(10, 0.3), 100.0 / 16, 8} {
		if math.Abs(float64(scales[column])-want) > 1e-5 {
			t.Errorf("the scale of column %d is %g, want %g", column, scales[column], want)
		}
	}
}

func TestAnyScalesKeepTheFunctionOfEveryArchitecture(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, o := range testmodel.EachArchitecture() {
		t.Run(o.Architecture, func(t *testing.T) {
			src, err := source.Open(t.Context(), testmodel.Write(t, o), source.Options{})
			testenv.Must(t, err)
			defer func() { testenv.Must(t, src.Close()) }()
			spec, err := engine.Check(src)
			testenv.Must(t, err)
			want, view, folds := outputs(t, src), src.Overlay(), spec.Graph.Folds()
			if len(folds) < spec.Layers {
				t.Errorf("there are only %d places to fold", len(folds))
			}
			for _, fold := range folds {
				s, squares := site{fold}, make([]float32, src.Tensor(fold.Matrices[0]).Columns())
				for column := range squares {
					squares[column] = float32(math.Exp(2 * random.NormFloat64()))
				}
				var scales []float32
				for _, size := range s.logSizes(squares) {
					scales = append(scales, float32(math.Exp(size)))
				}
				if slices.Max(scales) < 2*slices.Min(scales) {
					t.Errorf("the scales of %s are too near 1 to show a mistake", fold.Matrices)
				}
				s.apply(view, scales, map[string][]float32{fold.Matrices[0]: squares})
			}
			for name, model := range map[string]*source.Model{"folded": view, "original": src} {
				for id, got := range outputs(t, model) {
					if !(math.Abs(float64(got-want[id])) < 1e-4) {
						t.Fatalf("%s: output %d is %g, want %g", name, id, got, want[id])
					}
				}
			}
		})
	}
}
