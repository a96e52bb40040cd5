package layerwise

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

const testLength = 64

func randomChunks(random *rand.Rand, count, vocabulary int) [][]int32 {
	tokens := make([]int32, count*testLength)
	for i := range tokens {
		tokens[i] = int32(random.IntN(vocabulary))
	}
	return slices.Collect(slices.Chunk(tokens, testLength))
}

func start(t *testing.T, o testmodel.Options, gradients bool, random *rand.Rand) *Run {
	t.Helper()
	m, err := engine.Open(t.Context(), testmodel.Write(t, o), job.Settings{})
	testenv.Must(t, err)
	t.Cleanup(m.Close)
	r, err := Start(t.Context(), m, Options{
		Gradients: gradients, Chunks: randomChunks(random, 32, m.Spec.Vocabulary), Folder: t.TempDir(), Memory: 1 << 30,
	})
	testenv.Must(t, err)
	t.Cleanup(func() { r.Close(false) })
	return r
}

// logProbabilities returns those of every token at every position.
func logProbabilities(t *testing.T, m *engine.Model, chunks [][]int32) (all []float64) {
	t.Helper()
	states, err := m.Sweep(t.Context(), chunks, engine.SweepOptions{})
	testenv.Must(t, err)
	logits := make([]float32, len(chunks)*testLength*m.Spec.Vocabulary)
	testenv.Must(t, m.Logits(slices.Concat(states...), logits))
	for row := range slices.Chunk(logits, m.Spec.Vocabulary) {
		var sum float64
		for _, v := range row {
			sum += math.Exp(float64(v))
		}
		for _, v := range row {
			all = append(all, float64(v)-math.Log(sum))
		}
	}
	return all
}

func TestMeasuredCostsAreNearTheTrueDivergence(t *testing.T) {
	for _, tied := range []bool{false, true} {
		random := rand.New(rand.NewPCG(1, 2))
		r := start(t, testmodel.Options{Tied: tied}, true, random)
		candidates := map[string][]gguf.Type{r.original.HeadName(): {gguf.Q4_0, gguf.Q5_1}}
		for _, name := range []string{
			"token_embd", "blk.0.attn_v", "blk.0.ffn_down", "blk.1.attn_q", "blk.1.ffn_gate",
		} {
			candidates[name+".weight"] = []gguf.Type{gguf.Q4_0, gguf.Q5_1}
		}
		costs, err := r.Measure(t.Context(), candidates)
		testenv.Must(t, err)
		text := randomChunks(random, 8, r.original.Spec.Vocabulary)
		want := logProbabilities(t, r.original, text)
		for name, choices := range candidates {
			for i, typ := range choices {
				quantized, err := r.Quantize(t.Context(), map[string]gguf.Type{name: typ}) // the rest are F32
				testenv.Must(t, err)
				student, err := r.reference.Student(quantized)
				testenv.Must(t, err)
				var divergence float64
				for j, got := range logProbabilities(t, student.Model, text) {
					divergence += math.Exp(want[j]) * (want[j] - got) / float64(len(text)*testLength)
				}
				if ratio := float64(costs[name][i]) / divergence; !(ratio > 0.6 && ratio < 1.6) {
					t.Errorf("tied %v: %s as %s costs %g, and the estimate is %.2f times that",
						tied, name, typ, divergence, ratio)
				}
			}
		}
	}
}

// Every chunk starts with the same input, whose output falls short by the same amount.
func TestTheFirstTokenIsMendedInFull(t *testing.T) {
	const name = "blk.0.ffn_down.weight"
	missed := map[bool]float32{}
	for _, sink := range []bool{false, true} {
		random := rand.New(rand.NewPCG(3, 4))
		r := start(t, testmodel.Options{}, false, random)
		q := &quantizer{Run: r, types: map[string]gguf.Type{name: gguf.Q4_0}}
		s := r.newStatistics([]string{name})
		s.shortfall = linalg.New(s.columns, r.width)
		first, shortfall := simdtest.Bell(random, s.columns), simdtest.Bell(random, r.width)
		for chunk := range r.Chunks {
			x, errors := simdtest.Bell(random, testLength*s.columns), make([]float32, testLength*r.width)
			copy(x, first)
			copy(errors, shortfall)
			r.take(s, chunk, x, errors, nil)
		}
		testenv.Must(t, r.finishSite(t.Context(), s, sink))
		testenv.Must(t, q.round(t.Context(), s.names, s))
		before, after := make([]float32, s.columns), make([]float32, s.columns)
		for row, wanted := range shortfall {
			testenv.Must(t, r.original.Source.Tensor(name).Floats(row, 1, before, nil))
			testenv.Must(t, r.quantized.Tensor(name).Floats(row, 1, after, nil))
			miss := simd.Dot(after, first) - simd.Dot(before, first) - wanted
			missed[sink] += miss * miss / simd.Dot(shortfall, shortfall)
		}
	}
	if !(missed[true] < 0.01 && missed[false] > 0.1) {
		t.Errorf("the shares of the shortfall that are left are %v", missed)
	}
}
