package fold

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/testmodel"
	"github.com/zenlm/zq/job"
)

func logits(t *testing.T, src *source.Model) []float32 {
	t.Helper()
	m, err := engine.New(t.Context(), src, job.Settings{Threads: 1})
	if err != nil {
		t.Fatal(err)
	}
	session, err := m.NewSession(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	out, err := session.Next(t.Context(), []int32{5, 80, 99, 300, 7, 7, 41})
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func TestOnlyInputsThatStandOutAreTamed(t *testing.T) {
	s := site{output: func(column int) int { return column }}
	scales := s.tamed([]float32{0, 0.01, 1, 1, 1, 1, 3.9, 20 * 20, 100 * 100, 1e30})
	for column, want := range []float64{1, 1, 1, 1, 1, 1, 1, math.Pow(10, 0.3), 100.0 / 16, 8} {
		if math.Abs(float64(scales[column])-want) > 1e-5 {
			t.Errorf("the scale of column %d is %g, want %g", column, scales[column], want)
		}
	}
}

func TestAnyScalesKeepTheFunction(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, o := range []testmodel.Options{
		{Biases: true, DType: "BF16"}, {Architecture: "qwen2"}, {Architecture: "qwen3", HeadWidth: 32, Tied: true}, {Architecture: "gpt2", Tied: true},
	} {
		src, err := source.Open(t.Context(), testmodel.Write(t, o), source.Options{})
		if err != nil {
			t.Fatal(err)
		}
		spec, _ := engine.Check(src)
		want, view := logits(t, src), src.Overlay()
		for _, s := range sites(src, spec) {
			squares := make([]float32, src.Tensor(s.matrices[0]).Columns())
			for column := range squares {
				squares[column] = float32(math.Exp(2 * random.NormFloat64()))
			}
			var scales []float32
			for _, size := range s.logSizes(squares) {
				scales = append(scales, float32(math.Exp(size)))
			}
			s.apply(view, scales, map[string][]float32{s.matrices[0]: squares})
		}
		for name, model := range map[string]*source.Model{"folded": view, "original": src} {
			for id, got := range logits(t, model) {
				if !(math.Abs(float64(got-want[id])) < 1e-4) {
					t.Fatalf("%q, %s: logit %d is %g, want %g", o.Architecture, name, id, got, want[id])
				}
			}
		}
		if err := src.Close(); err != nil {
			t.Error(err)
		}
	}
}
