package engine

import (
	"context"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// Sessions share steps of any size, go back, and fail part of the way through the blocks.
func TestAHybridsLogitsDependOnlyOnItsTokens(t *testing.T) {
	tokens := randomTokens(batchTokens + 40)
	for _, architecture := range testmodel.Hybrids {
		dir := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		alone, m := open(t, dir, 1), open(t, dir, 3)
		if m.Spec.Graph.Draft != nil {
			testenv.Must(t, m.UseDraft())
		}
		wants := [][][]float32{sweepLogits(t, alone, tokens, 0), sweepLogits(t, alone, tokens[1:], 0)}
		if !slices.Equal(must(must(m.NewSession(t.Context())).Next(t.Context(), tokens)), wants[0][len(tokens)-1]) {
			t.Errorf("%s: the logits after a long prompt differ from the sweep's", architecture)
		}
		rapid.Check(t, func(t *rapid.T) {
			sessions := []*Session{must(m.NewSession(t.Context())), must(m.NewSession(t.Context()))}
			for range 6 {
				var steps []Step
				var want []float32
				for i, s := range sessions {
					if rapid.Bool().Draw(t, "mark") {
						s.Mark()
					}
					s.Truncate(max(0, len(s.Tokens())-rapid.IntRange(0, 9).Draw(t, "back")))
					seen, count := len(s.Tokens()), rapid.IntRange(1, 20).Draw(t, "count")
					wanted := min(count, rapid.SampledFrom([]int{0, 1, count}).Draw(t, "wanted"))
					steps = append(steps, Step{s, tokens[i+seen:][:count], wanted})
					want = append(want, slices.Concat(wants[i][seen+count-wanted:seen+count]...)...)
				}
				if rapid.IntRange(0, 4).Draw(t, "fails") == 4 {
					if _, err := m.Advance(&failing{t.Context(), 2}, steps...); err == nil {
						t.Fatal("the step did not fail")
					}
					continue
				}
				got := make([]float32, len(want))
				err := m.Logits(must(m.Advance(t.Context(), steps...)), got)
				if err != nil || !slices.Equal(got, want) {
					t.Fatalf("%s: the logits differ (error %v)", architecture, err)
				}
			}
			sessions[0].Clear()
			sessions[1].Clear()
		})
	}
}

// failing is a context that ends once it has been asked a few times.
type failing struct {
	context.Context
	left int
}

func (f *failing) Err() error {
	f.left--
	if f.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestAHybridsSessionGoesBackAtMostAPage(t *testing.T) {
	m, tokens := open(t, testmodel.Write(t, testmodel.Options{Architecture: "qwen3_next"}), 2), randomTokens(500)
	s, want := must(m.NewSession(t.Context())), sweepLogits(t, m, tokens, 0)
	for end := 195; end < 460; end++ {
		must(s.Next(t.Context(), tokens[:end]))
	}
	end := 460
	if count := testing.AllocsPerRun(20, func() {
		end++
		must(s.Next(t.Context(), tokens[:end]))
	}); count > 0 && simd.Current() != simd.Go {
		t.Errorf("a token makes %g allocations", count)
	}
	// These lie near the end of the answer, and near that of the prompt.
	for _, c := range []struct{ asked, kept int }{{470, 448}, {440, 384}, {194, 192}, {190, 128}} {
		s.Truncate(c.asked)
		if len(s.Tokens()) != c.kept {
			t.Errorf("going back to %d tokens keeps %d, want %d", c.asked, len(s.Tokens()), c.kept)
		}
		if !slices.Equal(must(s.Next(t.Context(), tokens[:c.kept+1])), want[c.kept]) {
			t.Errorf("the logits differ after going back to %d tokens", c.kept)
		}
	}
}

func TestSpeculationChangesNoLogit(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Echoing())
	m, plain := open(t, dir, 2), must(open(t, dir, 1).NewSession(t.Context()))
	testenv.Must(t, m.UseDraft())
	p, tokens := &Speculation{Session: must(m.NewSession(t.Context())), Tokens: 3}, randomTokens(30)
	for step := range 200 {
		if step == 120 {
			tokens = tokens[:100]
		}
		want := must(plain.Next(t.Context(), tokens))
		if !slices.Equal(must(p.Next(t.Context(), tokens)), want) {
			t.Fatalf("the logits after %d tokens differ", len(tokens))
		}
		tokens = append(tokens, int32(slices.Index(want, slices.Max(want))))
	}
	if p.Accepted < 40 || p.Accepted > p.Drafted-10 {
		t.Errorf("%d of %d guesses were right", p.Accepted, p.Drafted)
	}
	err := open(t, testmodel.Write(t, testmodel.Options{Architecture: "lfm2"}), 1).UseDraft()
	if err == nil || !strings.Contains(err.Error(), "no MTP head") {
		t.Errorf("got %v for a model without a head", err)
	}
}

func TestRotationKeepsAHybridsLogitsAndGuesses(t *testing.T) {
	dir, tokens := testmodel.Write(t, testmodel.Options{Architecture: "qwen3_5_text"}), randomTokens(40)
	src := must(source.Open(t.Context(), dir, source.Options{}))
	defer func() { testenv.Must(t, src.Close()) }()
	rotation := &arch.Rotation{Block: 32}
	for _, tensor := range src.Tensors {
		if arch.IsRotatable(tensor.Name) {
			rotation.Tensors = append(rotation.Tensors, tensor.Name)
		}
	}
	src.Rotate(rotation)
	rotated := must(New(t.Context(), src, job.Settings{Threads: 1}))
	defer rotated.Close()
	var logits [2][]float32
	var guesses [2][]int32
	for i, m := range []*Model{open(t, dir, 1), rotated} {
		testenv.Must(t, m.UseDraft())
		s := must(m.NewSession(t.Context()))
		logits[i] = must(s.Next(t.Context(), tokens))
		guesses[i] = must(s.Guess([]int32{5}, 6))
	}
	isClose := func(a, b float32) bool { return max(a-b, b-a) < 1e-3 }
	if !slices.EqualFunc(logits[0], logits[1], isClose) || !slices.Equal(guesses[0], guesses[1]) {
		t.Errorf("the logits differ, or the guesses %v", guesses)
	}
}

func TestASweepShowsEachMatrixOfTheMTPHead(t *testing.T) {
	m, seen := open(t, testmodel.Write(t, testmodel.Echoing()), 1), map[string]int{}
	observe := func(names []string, inputs []Input) {
		for _, name := range names {
			seen[name] += len(inputs[0].X)
		}
	}
	must(m.Sweep(t.Context(), [][]int32{randomTokens(20)}, SweepOptions{Observe: observe, Draft: true}))
	for _, tensor := range m.Source.Tensors {
		if strings.HasPrefix(tensor.Name, "blk.3.") && tensor.Rows() > 1 && seen[tensor.Name] != 20*tensor.Columns() {
			t.Errorf("%s had %d inputs", tensor.Name, seen[tensor.Name])
		}
	}
	if seen["blk.3.nextn.eh_proj.weight"] == 0 {
		t.Error("the model has no MTP head")
	}
}
