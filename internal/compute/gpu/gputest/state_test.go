package gputest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

var hybrids = []string{"qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"}

// Sessions share steps of any size, and go back to a mark, to a step's start and into a step.
func TestAHybridsLogitsDependOnlyOnItsTokens(t *testing.T) {
	tokens, random := randomTokens(50), rand.New(rand.NewPCG(2, 2))
	for architecture, s := range map[string]job.Settings{"qwen3_5_text": onGPU, "granitemoehybrid": spread} {
		m := open(t, testmodel.Write(t, testmodel.Options{Architecture: architecture}), s)
		size, wants := m.Spec.Vocabulary, [][]float32{sweepLogits(t, m, tokens), sweepLogits(t, m, tokens[1:])}
		sessions := []*engine.Session{must(m.NewSession(t.Context())), must(m.NewSession(t.Context()))}
		for round := range 12 {
			var steps []engine.Step
			var want []float32
			for i, session := range sessions {
				if round%3 == 1 {
					session.Mark()
				}
				session.Truncate(max(0, len(session.Tokens())-random.IntN(4)))
				seen, count := len(session.Tokens()), 1+random.IntN(4)
				wanted := []int{1, count, count}[(round+i)%3]
				steps = append(steps, engine.Step{Session: session, Tokens: tokens[i+seen:][:count], Wanted: wanted})
				want = append(want, wants[i][(seen+count-wanted)*size:(seen+count)*size]...)
			}
			got := make([]float32, len(want))
			testenv.Must(t, m.Predict(t.Context(), steps, got))
			if !slices.Equal(got, want) {
				t.Fatalf("in round %d the logits of %s differ from the sweep's", round, architecture)
			}
		}
	}
}

func TestAStateCrossesTheBatchesOfASweep(t *testing.T) {
	path := testmodel.Write(t, testmodel.Options{Architecture: "granitemoehybrid", Layers: 1, FeedForward: 32})
	tokens := [][]int32{randomTokens(530)}
	states := func(s job.Settings) []float32 {
		return must(open(t, path, s).Sweep(t.Context(), tokens, engine.SweepOptions{From: 512}))[0]
	}
	agree(t, "the final states", states(onGPU), states(onCPU), 1e-3)
}

func TestAStateHasTheCPUsLayout(t *testing.T) {
	path, tokens := testmodel.Write(t, testmodel.Options{Architecture: "qwen3_next"}), randomTokens(9)
	state := func(s job.Settings) []float32 {
		session := must(open(t, path, s).NewSession(t.Context()))
		must(session.Next(t.Context(), tokens))
		return simd.AsFloats(session.State())
	}
	agree(t, "the state", state(spread), state(onCPU), 1e-3)
}

// Another session's step takes the failure away, so only this one's state can tell of it.
func TestAStateThatAFailureSpoiledIsNotUsed(t *testing.T) {
	needRig(t)
	m, tokens := open(t, testmodel.Write(t, testmodel.Options{Architecture: "lfm2"}), onGPU), randomTokens(5)
	session := must(m.NewSession(t.Context()))
	want := slices.Clone(must(session.Next(t.Context(), tokens)))
	session.Clear()
	must(m.Advance(t.Context(), engine.Step{Session: session, Tokens: tokens, Wanted: len(tokens)}))
	m.Queue().Allocate(2 << 30)
	session.Truncate(3)
	testenv.WantError(t, m.Err(), "more are needed")
	if session.State() != nil {
		t.Error("the spoiled state is shown")
	}
	_, err := session.Next(t.Context(), tokens)
	testenv.WantError(t, err, "lost this sequence's recurrent state")
	session.Clear()
	if !slices.Equal(must(session.Next(t.Context(), tokens)), want) {
		t.Error("the session cannot start again")
	}
}
