package layerwise

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// plantedInputs returns one chunk's inputs to an expert's down matrix in a rounded model, and how far
// the original's are from them. The first token has a huge activation, and an error in proportion.
func plantedInputs(random *rand.Rand, huge []float32) (rounded engine.Input, drift []float32) {
	const tokens = 16
	rounded.X, drift = simdtest.Bell(random, tokens*len(huge)), simdtest.Bell(random, tokens*len(huge))
	simd.Affine(drift, drift, 0, 0.1)
	for i, v := range huge {
		drift[i] *= 1 + 30*v*v/1e6
		rounded.X[i] += v - drift[i]
	}
	rounded.Weights = slices.Repeat([]float32{0.5}, tokens)
	return rounded, drift
}

func TestEitherTheCapOrTheCheckSavesAnExpertFromHugeActivations(t *testing.T) {
	const name = "blk.0.ffn_down_exps.weight"
	// errorOf returns the squared error on ordinary tokens, as a share of plain rounding's.
	errorOf := func(capped, checked bool) float32 {
		random := rand.New(rand.NewPCG(5, 6))
		r := start(t, testmodel.Options{Architecture: "qwen3_moe"}, true, random)
		q := &quantizer{Run: r, types: map[string]gguf.Type{name: gguf.Q4_0}}
		tensor := r.original.Source.Tensor(name)
		huge := make([]float32, tensor.Columns())
		huge[3], huge[20] = 5000, -3000
		g := r.newGroup([]string{name}, math.MaxFloat32)
		g.drift = linalg.New(g.columns, g.columns)
		if sample, _ := plantedInputs(random, huge); capped {
			g.limit = inputLimit([]engine.Input{sample}, len(huge))
		}
		for range 32 {
			rounded, drift := plantedInputs(random, huge)
			r.addTo(g, false, rounded, drift, nil)
		}
		for chunk := 0; checked && chunk < 8; chunk++ { // these have no huge token
			rounded, drift := plantedInputs(random, make([]float32, len(huge)))
			r.addTo(g, true, rounded, drift, nil)
		}
		r.finishGroup(g, nil, 0)
		fitted := map[string][]byte{}
		testenv.Must(t, q.roundGroup(t.Context(), g.statistics, 0, settings{}, fitted))
		plain, err := write.Bytes(t.Context(), write.Tensor{Source: tensor, Type: gguf.Q4_0}, 1, nil)
		testenv.Must(t, err)
		distance := func(data []byte) float32 { // ordinary inputs are white, so this is their error
			size := tensor.Shape[0] * tensor.Shape[1]
			want, got := make([]float32, size), make([]float32, size)
			testenv.Must(t, tensor.Floats(0, tensor.Shape[1], want, nil))
			testenv.Must(t, quantblock.Decode(gguf.Q4_0, data[:gguf.Q4_0.RowBytes(size)], got))
			r.subtract(want, got)
			return simd.Dot(got, got)
		}
		return distance(fitted[name]) / distance(plain)
	}
	capped, checked, neither := errorOf(true, false), errorOf(false, true), errorOf(false, false)
	if capped > 2 || checked > 2 || neither < 5 {
		t.Errorf("the error over plain rounding's is %.3g with the cap, %.3g with the check, and %.3g with neither",
			capped, checked, neither)
	}
}

// The fitted tokens say that one row lacks a great deal, and the held-out ones that it lacks nothing.
func TestARowThatTheTrialMissesIsRoundedPlainly(t *testing.T) {
	const name, misled = "blk.0.ffn_down.weight", 2
	random := rand.New(rand.NewPCG(7, 8))
	r := start(t, testmodel.Options{Width: 256, FeedForward: 64}, false, random)
	q := &quantizer{Run: r, types: map[string]gguf.Type{name: gguf.Q4_0}}
	s := q.siteStatistics(true, []string{name})
	for chunk := range r.Chunks {
		x, errors := simdtest.Bell(random, testLength*s.columns), make([]float32, testLength*r.width)
		for token := range testLength {
			own := errors[token*r.width:][:r.width]
			simd.Affine(own, slices.Repeat(x[token*s.columns:][:s.columns], 4), 0, 0.05)
			if chunk < r.fitted {
				own[misled] *= 1000
			}
		}
		r.take(s, chunk, x, errors, nil)
	}
	r.finish(s, 0)
	testenv.Must(t, q.round(t.Context(), s.names, s))
	before, after := make([]float32, s.columns), make([]float32, s.columns)
	var mended float32
	for row := range r.width {
		testenv.Must(t, r.original.Source.Tensor(name).Floats(row, 1, before, nil))
		testenv.Must(t, r.quantized.Tensor(name).Floats(row, 1, after, nil))
		moved := after[row%s.columns] - before[row%s.columns]
		if row == misled && math.Abs(float64(moved)) > 0.1 {
			t.Errorf("the misled row has moved by %g", moved)
		}
		mended += moved / 0.05 / float32(r.width)
	}
	if mended < 0.5 {
		t.Errorf("the other rows make up for only %.2f of their shortfall", mended)
	}
}

func TestHeldOutChunksAreSpreadAndNoneIsLost(t *testing.T) {
	for count, want := range map[int][]int32{1: nil, 2: {1}, 30: {7, 22}} {
		var chunks [][]int32
		for i := range count {
			chunks = append(chunks, []int32{int32(i)})
		}
		ordered, fitted := holdOut(chunks)
		all := slices.Concat(ordered...)
		whole := slices.Equal(slices.Sorted(slices.Values(all)), slices.Concat(chunks...))
		if !slices.Equal(all[fitted:], want) || !whole {
			t.Errorf("%d chunks become %v, of which %d are fitted", count, all, fitted)
		}
	}
}
