package distill

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/autograd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// asFloats returns a model with the same values, whose products do not round their inputs.
func asFloats(m *source.Model) *source.Model {
	view := m.Overlay()
	for _, t := range view.Tensors {
		t.RoundTo(gguf.F32)
	}
	return view
}

func TestSlopesForetellTheChangeInDivergence(t *testing.T) {
	for architecture, typ := range map[string]gguf.Type{
		"llama": gguf.Q4_1, "gpt2": gguf.Q4_0, "phi3": gguf.IQ4_NL, "qwen3": gguf.Q4_0, "deepseek_v3": gguf.Q4_1,
	} {
		path := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		teacher, err := engine.Open(t.Context(), path, job.Settings{})
		testenv.Must(t, err)
		defer teacher.Close()
		random, tokens := rand.New(rand.NewPCG(1, 2)), make([]int32, 48)
		for i := range tokens {
			tokens[i] = int32(random.IntN(teacher.Spec.Vocabulary))
		}
		states, err := teacher.Sweep(t.Context(), [][]int32{tokens}, engine.SweepOptions{})
		testenv.Must(t, err)
		pass := func(m *source.Model, o engine.BackwardOptions) float64 {
			student, err := teacher.Native().Student(asFloats(m))
			testenv.Must(t, err)
			student.CacheType, o.Teacher = gguf.F32, &engine.Teacher{Model: teacher.Native(), States: states}
			results, err := student.Backward(t.Context(), [][]int32{tokens}, o)
			testenv.Must(t, err)
			return float64(simd.Sum(results[0].Divergence))
		}

		// Only the last block is rounded, so that no small change sends a token to another expert.
		rounded, last := teacher.Source.Overlay(), teacher.Spec.Graph.Layers[teacher.Spec.Layers-1]
		sites := last.Sites()
		if last.Route != nil {
			sites = slices.DeleteFunc(sites, func(s *graph.Site) bool { return !s.Input.Routed })
		}
		var names []string
		for _, site := range sites {
			for _, name := range site.Tensors() {
				data, err := write.Bytes(t.Context(), write.Tensor{Source: rounded.Tensor(name), Type: typ}, 1, nil)
				testenv.Must(t, err)
				rounded.Tensor(name).Replace(typ, data)
				names = append(names, name)
			}
		}
		c := NewCollector(rounded, teacher.Pool(), nil)
		pass(rounded, engine.BackwardOptions{Learn: func(_ int, f autograd.Factors) { c.Add(f) }})
		slopes, err := c.Slopes()
		testenv.Must(t, err)
		names = append(names, "output_norm.weight")
		if architecture == "qwen3" {
			names = append(names, "blk.0.attn_q_norm.weight")
		}
		for _, name := range names {
			loss := func(size float32) (along, loss float64) {
				changes := slices.Clone(slopes[name])
				simd.Affine(changes, changes, 0, size/simd.Magnitude(changes))
				view := rounded.Overlay()
				*view.Tensor(name) = *Changed(rounded.Tensor(name), changes, 1)
				return float64(simd.Dot(changes, slopes[name])), pass(view, engine.BackwardOptions{LossOnly: true})
			}
			want, up := loss(0.03)
			_, down := loss(-0.03)
			if got := (up - down) / 2; !(math.Abs(got/want-1) < 0.05) {
				t.Errorf("%s, %s: the divergence changes by %g, and the slopes say %g", architecture, name, got, want)
			}
		}
	}
}
