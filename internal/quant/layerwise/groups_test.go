package layerwise

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// plantedInputs returns one chunk's inputs to an expert's down matrix, in the original and in
// a rounded model. The first token has a huge activation, and an error in proportion.
func plantedInputs(random *rand.Rand, huge []float32) (original []float32, rounded engine.Input) {
	const tokens = 16
	columns := len(huge)
	original, rounded.X = simdtest.Bell(random, tokens*columns), simdtest.Bell(random, tokens*columns)
	for i := range original {
		if i < columns {
			original[i] += huge[i]
			rounded.X[i] *= 1 + 30*huge[i]*huge[i]/1e6
		}
		rounded.X[i] = original[i] + 0.1*rounded.X[i]
	}
	for range tokens {
		rounded.Weights = append(rounded.Weights, 0.5)
	}
	return original, rounded
}

func TestHugeActivationsDoNotRuinAnExpertForOrdinaryTokens(t *testing.T) {
	const name = "blk.0.ffn_down_exps.weight"
	// errorOf returns the squared error on ordinary tokens, as a share of plain rounding's.
	errorOf := func(capped bool) float32 {
		random := rand.New(rand.NewPCG(5, 6))
		r := start(t, testmodel.Options{Architecture: "qwen3_moe"}, Best, random)
		q := &quantizer{Run: r, types: map[string]gguf.Type{name: gguf.Q4_0}}
		tensor := r.original.Source.Tensor(name)
		huge := make([]float32, tensor.Columns())
		huge[3], huge[20] = 5000, -3000
		_, sample := plantedInputs(random, huge)
		g := r.newGroup([]string{name}, math.MaxFloat32, true)
		if capped {
			g.limit = inputLimit([]engine.Input{sample}, len(huge))
		}
		for range 32 {
			original, rounded := plantedInputs(random, huge)
			r.addTo(g, rounded, original)
		}
		r.finishGroup(g, nil)
		fitted := map[string][]byte{}
		testenv.Must(t, q.roundGroup(t.Context(), g.statistics, 0, fitted))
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
	if capped, uncapped := errorOf(true), errorOf(false); capped > 2 || uncapped < 10 {
		t.Errorf("the error is %.3g times that of plain rounding, and without the cap %.3g times", capped, uncapped)
	}
}
