package engine

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(t *testing.T, path string, threads int) *Model {
	t.Helper()
	m := must(Open(t.Context(), path, job.Settings{Threads: threads}))
	t.Cleanup(m.Close)
	return m
}

func randomTokens(count int) []int32 {
	random, tokens := rand.New(rand.NewPCG(1, 1)), make([]int32, count)
	for i := range tokens {
		tokens[i] = random.Int32N(testmodel.Tokens)
	}
	return tokens
}

// sweepLogits returns the logits of each token from the given one on.
func sweepLogits(t *testing.T, m *Model, tokens []int32, from int) [][]float32 {
	t.Helper()
	// Another chunk goes first, and leaves its keys and values behind.
	states := must(m.Sweep(t.Context(), [][]int32{append([]int32{9}, tokens...), tokens}, SweepOptions{From: from}))[1]
	logits := make([]float32, (len(tokens)-from)*m.Spec.Vocabulary)
	if err := m.Logits(states, logits); err != nil {
		t.Fatal(err)
	}
	return slices.Collect(slices.Chunk(logits, m.Spec.Vocabulary))
}

// sessionLogits is sweepLogits for the engine under test, a few tokens at a time.
func sessionLogits(t *testing.T, path string, tokens []int32) (rows [][]float32) {
	t.Helper()
	m := must(Open(t.Context(), path, testenv.OnEngine(job.Settings{Threads: 2})))
	defer m.Close()
	session := must(m.NewSession(t.Context()))
	for part := range slices.Chunk(tokens, 11) {
		logits := make([]float32, len(part)*m.Spec.Vocabulary)
		testenv.Must(t, m.Logits(must(m.Advance(t.Context(), Step{session, part, len(part)})), logits))
		rows = slices.AppendSeq(rows, slices.Chunk(logits, m.Spec.Vocabulary))
	}
	return rows
}

func TestLogitsMatchThePlainTransformer(t *testing.T) {
	tokens := randomTokens(45)
	for _, o := range []testmodel.Options{
		{Architecture: "llama"},
		{Architecture: "llama", Biases: true, Tied: true, Width: 72, Heads: 6, KVHeads: 3, FeedForward: 50},
		{Architecture: "mistral", DType: "F16"},
		{Architecture: "qwen2", DType: "BF16"},
		{Architecture: "qwen3", HeadWidth: 48},
		{Architecture: "gpt2", Tied: true},
	} {
		path := testmodel.Write(t, o)
		want := plainLogits(testmodel.Weights(o), o.Architecture, open(t, path, 1).Spec, tokens)
		t.Run(o.Architecture, func(t *testing.T) {
			check := func(t *testing.T, rows [][]float32, tolerance float64) {
				for position, logits := range rows {
					for id, got := range logits {
						if !(math.Abs(float64(got)-want[position][id]) < tolerance) {
							t.Fatalf("position %d, token %d: got %g, want %g", position, id, got, want[position][id])
						}
					}
				}
			}
			simdtest.EachLevel(t, func(t *testing.T) { check(t, sweepLogits(t, open(t, path, 2), tokens, 0), 1e-3) })
			// llama.cpp rounds inputs to their weights' type, and has a 16-bit table for GELU.
			check(t, sessionLogits(t, path, tokens), map[string]float64{Own: 1e-3, Llama: 5e-2}[testenv.Engine()])
		})
	}
}

// quantized writes a checkpoint's matrices in the given type.
func quantized(t *testing.T, dir string, typ gguf.Type) string {
	t.Helper()
	src := open(t, dir, 1).Source
	o := write.Options{Path: filepath.Join(t.TempDir(), "model.gguf"), Meta: src.Meta}
	for _, tensor := range src.Tensors {
		to := write.Tensor{Source: tensor, Type: tensor.Type}
		if len(tensor.Shape) == 2 {
			to.Type = typ
		}
		o.Tensors = append(o.Tensors, to)
	}
	must(write.Write(t.Context(), o))
	return o.Path
}

func TestLogitsDoNotDependOnThreadsBatchOrCache(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "qwen3", Width: 32, Heads: 2, KVHeads: 1})
	tokens := randomTokens(batchTokens + 40)
	for _, path := range []string{dir, quantized(t, dir, gguf.Q5_1)} {
		simdtest.EachLevel(t, func(t *testing.T) {
			const from = 3
			want := sweepLogits(t, open(t, path, 1), tokens, from)
			session := must(open(t, path, 3).NewSession(t.Context()))
			ends := []int{len(tokens), 4, 5, 6, 9, 40, 40, 33, 300, batchTokens, batchTokens + 1, len(tokens)}
			for _, end := range ends {
				if end == 300 { // a history that changes in its middle
					must(session.Next(t.Context(), slices.Concat(tokens[:20], tokens[100:180])))
				}
				if !slices.Equal(must(session.Next(t.Context(), tokens[:end])), want[end-1-from]) {
					t.Fatalf("%s: the logits after %d tokens differ from the sweep's", path, end)
				}
			}
		})
	}
}

func TestSessionsInOneBatchGetTheLogitsTheyWouldAlone(t *testing.T) {
	o := testmodel.Options{Architecture: "qwen3", Width: 64, Heads: 4, KVHeads: 2}
	m := open(t, quantized(t, testmodel.Write(t, o), gguf.Q4_0), 2)
	random, tokens := rand.New(rand.NewPCG(2, 2)), randomTokens(200)
	for _, m.CacheType = range matmul.CacheTypes {
		var sessions []*Session
		var wants [][][]float32
		for i := range 4 {
			sessions = append(sessions, must(m.NewSession(t.Context())))
			wants = append(wants, sweepLogits(t, m, tokens[i:], 0))
		}
		for range 8 {
			var steps []Step
			var want []float32
			for i, s := range sessions {
				seen, count := len(s.Tokens()), 1+random.IntN(20)*random.IntN(2)
				step := Step{Session: s, Tokens: tokens[i+seen:][:count], Wanted: random.IntN(count + 1)}
				steps = append(steps, step)
				want = append(want, slices.Concat(wants[i][seen+count-step.Wanted:seen+count]...)...)
			}
			got := make([]float32, len(want))
			if err := m.Logits(must(m.Advance(t.Context(), steps...)), got); err != nil || !slices.Equal(got, want) {
				t.Fatalf("with a %s cache the logits differ (error %v)", m.CacheType, err)
			}
		}
	}
}

func TestATokenAllocatesNothing(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "qwen3", Width: 64, Heads: 4, KVHeads: 2})
	if simd.Current() == simd.Go {
		t.Skip("the plain Go kernels may allocate")
	}
	session, tokens := must(open(t, quantized(t, dir, gguf.Q4_0), 2).NewSession(t.Context())), randomTokens(300)
	must(session.Next(t.Context(), tokens))
	testenv.Must(t, session.model.Settle())
	end := 270
	if count := testing.AllocsPerRun(20, func() {
		end++
		must(session.Next(t.Context(), tokens[:end]))
	}); count > 0 {
		t.Errorf("a token makes %g allocations", count)
	}
}

func TestRefusals(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "gpt2", Tied: true, Context: 16})
	gpt2 := must(Open(t.Context(), dir, testenv.OnEngine(job.Settings{})))
	defer gpt2.Close()
	session := must(gpt2.NewSession(t.Context()))
	for want, tokens := range map[string][]int32{
		"no tokens": nil, "16 positions": randomTokens(17), "token 9999": {9999},
	} {
		if _, err := session.Next(t.Context(), tokens); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := session.Next(cancelled, randomTokens(4)); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v after a cancel", err)
	}

	broken := open(t, testmodel.Write(t, testmodel.Options{Edit: func(tensors map[string]*testmodel.Tensor) {
		tensors["model.layers.1.mlp.down_proj.weight"].Values[3] = float32(math.Inf(1))
	}}), 1)
	_, err := broken.Sweep(t.Context(), [][]int32{randomTokens(4)}, SweepOptions{})
	if err == nil || !strings.Contains(err.Error(), "blk.1.") {
		t.Errorf("got %v, want the broken block's name", err)
	}
}

func TestALongPromptStopsHalfWayAndLeavesTheSessionSound(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Context: 32768}), 1)
	session, tokens := must(m.NewSession(t.Context())), randomTokens(32000)
	want := slices.Clone(must(session.Next(t.Context(), tokens[:20])))
	session.Clear()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond) // the whole takes many seconds
	defer cancel()
	if _, err := session.Next(ctx, tokens); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v after the deadline", err)
	}
	session.Clear()
	if !slices.Equal(must(session.Next(t.Context(), tokens[:20])), want) {
		t.Error("the next prompt gives other logits")
	}
}
