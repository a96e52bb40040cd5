package gptq

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

const rows, columns, tokens = 70, 512, 700

// correlated returns inputs in which each column follows the one 37 before it.
func correlated(random *rand.Rand) []float32 {
	x := simdtest.Bell(random, tokens*columns)
	for row := range slices.Chunk(x, columns) {
		for column := 37; column < columns; column++ {
			row[column] = 0.9*row[column-37] + 0.4*row[column]
		}
		for column := range row {
			row[column] *= float32(1 + column*7%5)
		}
	}
	return x
}

func outputs(x, w []float32) (y []float32) {
	for input := range slices.Chunk(x, columns) {
		for row := range slices.Chunk(w, columns) {
			y = append(y, simd.Dot(input, row))
		}
	}
	return y
}

func minus(a, b []float32) []float32 {
	difference := make([]float32, len(a))
	simd.Affine(difference, b, 0, -1)
	simd.Add(difference, a)
	return difference
}

func distance(a, b []float32) float64 { d := minus(a, b); return float64(simd.Dot(d, d)) }

func product(pool *parallel.Pool, a, b []float32) *linalg.Matrix {
	var left, right linalg.Samples
	ones := slices.Repeat([]float32{1}, tokens)
	left.Set(pool, a, len(a)/tokens, ones)
	right.Set(pool, b, len(b)/tokens, ones)
	out := linalg.New(len(a)/tokens, len(b)/tokens)
	out.AddProduct(pool, &left, &right)
	return out
}

func decode(t *testing.T, typ gguf.Type, data []byte) []float32 {
	t.Helper()
	values := make([]float32, rows*columns)
	if err := quantblock.Decode(typ, data, values); err != nil {
		t.Fatal(err)
	}
	return values
}

func round(t *testing.T, pool *parallel.Pool, x, w []float32, p Problem) Result {
	t.Helper()
	covariance := product(pool, x, x)
	f, err := (&Factorer{Pool: pool}).Factor(covariance, NewDamping(covariance, columns, 1, 1e-3, 0), p.Format.Runs())
	if err != nil {
		t.Fatal(err)
	}
	p.Rows, p.Read = rows, func(first, _ int, dst []float32) error { copy(dst, w[first*columns:]); return nil }
	result, err := f.Round(t.Context(), pool, p)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestFeedbackBeatsNearestAndKnowsItsLoss(t *testing.T) {
	random, one, three := rand.New(rand.NewPCG(1, 1)), parallel.NewPool(1), parallel.NewPool(3)
	defer three.Close()
	x, w := correlated(random), simdtest.Bell(random, rows*columns)
	want, importance := outputs(x, w), make([]float32, columns)
	for input := range slices.Chunk(x, columns) {
		simd.AddSquares(importance, input)
	}
	check := func(t *testing.T, typ gguf.Type) {
		nearest := make([]byte, typ.RowBytes(len(w)))
		if err := quantblock.Encode(typ, w, columns, importance, nearest); err != nil {
			t.Fatal(err)
		}
		p := Problem{Format: quantblock.Lookup(typ)}
		result := round(t, one, x, w, p)
		got := distance(outputs(x, decode(t, typ, result.Data)), want)
		plain := distance(outputs(x, decode(t, typ, nearest)), want)
		if !(got < 0.5*plain) || math.Abs(result.Loss/got-1) > 0.1 {
			t.Errorf("%s: the loss is %g and is said to be %g; without feedback it is %g", typ, got, result.Loss, plain)
		}
		for packed := range slices.Chunk(result.Data, typ.BlockBytes()) {
			if typ == gguf.Q8_0 && slices.Contains(packed[2:], 0x80) {
				t.Fatal("Q8_0 has a code of -128, which the kernels of llama.cpp do not take")
			}
		}
		if !bytes.Equal(round(t, three, x, w, p).Data, result.Data) {
			t.Errorf("%s: the bytes depend on the thread count", typ)
		}
	}
	for _, typ := range []gguf.Type{
		gguf.Q4_0, gguf.Q4_1, gguf.Q5_0, gguf.Q5_1, gguf.Q2_K, gguf.Q3_K, gguf.Q5_K, gguf.Q6_K, gguf.Q8_0,
	} {
		check(t, typ)
	}
	simdtest.EachLevel(t, func(t *testing.T) { check(t, gguf.Q4_K) })
}

func TestAimingMendsAShortfall(t *testing.T) {
	random, pool := rand.New(rand.NewPCG(2, 2)), parallel.NewPool(1)
	original, w := correlated(random), simdtest.Bell(random, rows*columns)
	x := slices.Clone(original)
	for i := range x { // an error that other weights can undo
		x[i] *= 1 + 0.2*float32(i%columns%3-1)
	}
	want, format := outputs(original, w), quantblock.Lookup(gguf.Q6_K)
	miss := func(p Problem) float64 {
		p.Format = format
		return distance(outputs(x, decode(t, format.Type, round(t, pool, x, w, p).Data)), want)
	}
	plain, shortfall := miss(Problem{}), product(pool, x, minus(want, outputs(x, w)))
	for name, c := range map[string]struct {
		Problem
		share float64
	}{
		"shortfall": {Problem{Shortfall: shortfall, Aim: 1}, 0},
		"drift":     {Problem{Drift: product(pool, minus(original, x), x), Aim: 1}, 0},
		"half":      {Problem{Shortfall: shortfall, Aim: 0.5}, 0.25},
	} {
		if got := miss(c.Problem) / plain; math.Abs(got-c.share) > 0.02 {
			t.Errorf("%s: %g of the error is left, want %g", name, got, c.share)
		}
	}
}

func TestHardCovariancesGiveSoundWeights(t *testing.T) {
	random, pool := rand.New(rand.NewPCG(3, 3)), parallel.NewPool(1)
	w := simdtest.Bell(random, rows*columns)
	for name, spoil := range map[string]func(x []float32){
		"no input":      func(x []float32) { clear(x) },
		"three tokens":  func(x []float32) { clear(x[3*columns:]) },
		"huge channels": func(x []float32) { x[5], x[6], x[300] = 1e4, -1e4, 3e3 },
		"dead channels": func(x []float32) {
			for input := range slices.Chunk(x, columns) {
				clear(input[:400])
			}
		},
	} {
		x := correlated(random)
		spoil(x)
		rounded := decode(t, gguf.Q4_K, round(t, pool, x, w, Problem{Format: quantblock.Lookup(gguf.Q4_K)}).Data)
		if share := distance(rounded, w) / float64(len(w)); !(share < 0.1) {
			t.Errorf("%s: the weights moved by %g of their energy", name, share)
		}
	}
	x := correlated(random)
	x[9] = float32(math.Inf(1))
	covariance := product(pool, x, x)
	damping := UsualDamping(covariance, columns, 1, tokens)
	if _, err := (&Factorer{Pool: pool}).Factor(covariance, damping, []int{32, 1}); err == nil {
		t.Error("an infinite input is accepted")
	}
}

func TestDampingFollowsARotation(t *testing.T) {
	const block = 128
	random, pool := rand.New(rand.NewPCG(4, 4)), parallel.NewPool(1)
	x, errors := correlated(random), simdtest.Bell(random, columns)
	variances := make([]float32, columns)
	for input := range slices.Chunk(x, columns) {
		input[7] *= 30
		simd.AddSquares(variances, input)
	}
	var want, got float64
	median := slices.Sorted(slices.Values(variances))[columns/2]
	for channel, e := range errors {
		want += float64((0.1*median + 0.5*variances[channel]) * e * e)
	}
	simd.Hadamard(x, block)
	simd.Hadamard(errors, block)
	damping := NewDamping(product(pool, x, x), columns, block, 0.1, 0.5)
	for row, a := range errors {
		for column, b := range errors {
			got += float64(a * damping.at(row, column) * b)
		}
	}
	if math.Abs(got/want-1) > 0.005 {
		t.Errorf("an error's damped cost is %g after the rotation, and %g before it", got, want)
	}
}

func TestOrderKeepsRunsTogether(t *testing.T) {
	diagonal := []float32{1, 2, 9, 0, 5, 6, 4, 4}
	if got, want := order(diagonal, []int{4, 2, 1}), []int{0, 1, 3, 2, 7, 6, 4, 5}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got, want := order(diagonal, []int{4, 2}), []int{1, 0, 3, 2, 7, 6, 5, 4}; !slices.Equal(got, want) {
		t.Errorf("with cells of two: got %v, want %v", got, want)
	}
}
