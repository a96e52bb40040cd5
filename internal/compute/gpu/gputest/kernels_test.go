package gputest

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/quant/gptq"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestEachProductMatchesItsReferenceAndIsBatchInvariant(t *testing.T) {
	const rows, tokens = 37, 35
	q, pool, random := openQueue(t), parallel.NewPool(1), rand.New(rand.NewPCG(1, 1))
	defer pool.Close()
	defer simd.Use(simd.Current())
	simd.Use(simd.Go)
	types := []gguf.Type{gguf.F32, gguf.F16, gguf.BF16}
	for _, f := range quantblock.Readable() {
		types = append(types, f.Type)
	}
	for i, typ := range types {
		columns := 2 * 256
		if typ.BlockSize() < 256 { // the last chunk is then short
			columns += 3 * typ.BlockSize()
		}
		if i%8 == 0 { // more chunks than a block has warps
			columns += 16 * 256
		}
		stored := quantblock.Random(random, typ, rows, columns)
		here := must(matmul.Pack(pool, typ, rows, columns, func(first, _ int, _ *[]byte) ([]byte, error) {
			return stored[first*typ.RowBytes(columns):], nil
		}))
		there, x := here.Clone(), make([]float32, 0, tokens*columns)
		for range tokens {
			x = append(x, gpu.ExactInputs(random, columns)...)
		}
		q.Take(there)
		multiply := func(m *matmul.Matrix, x []float32) []float32 {
			out := make([]float32, len(x)/columns*rows)
			matmul.NewMultiplier(pool).Multiply(x, matmul.Product{Matrix: m, Out: out})
			return out
		}
		together := multiply(there, x)
		testenv.Must(t, q.Err())
		agree(t, typ, together, multiply(here, x), 1e-4)
		if !slices.Equal(multiply(there, x[(tokens-1)*columns:]), together[(tokens-1)*rows:]) {
			t.Errorf("%s: a token alone gets other bits than in a batch", typ)
		}
	}
}

func normals(random *rand.Rand, count int) []float32 {
	x := make([]float32, count)
	for i := range x {
		x[i] = float32(random.NormFloat64())
	}
	return x
}

func TestErrorFeedbackMatchesTheCPUs(t *testing.T) {
	t.Run("several stretches", func(t *testing.T) { testErrorFeedback(t, 70, 288) })
	t.Run("several waves", func(t *testing.T) { testErrorFeedback(t, 2100, 64) })
}

func testErrorFeedback(t *testing.T, rows, columns int) {
	const tokens = 400
	pool, random := parallel.NewPool(2), rand.New(rand.NewPCG(1, 1))
	defer pool.Close()
	x, drifts := normals(random, tokens*columns), normals(random, tokens*columns)
	weights := normals(random, rows*columns)
	for i := 1; i < len(x); i++ {
		x[i] += 0.8 * x[i-1]
	}
	for _, values := range [][]float32{x, drifts} { // so that the GPU's samples are exact
		for i, v := range values {
			values[i] = math.Float32frombits(math.Float32bits(v) &^ 0xffff)
		}
	}
	round := func(q *gpu.Queue) (*linalg.Matrix, gptq.Result) {
		inputs, errors := linalg.Samples{Queue: q}, linalg.Samples{Queue: q}
		covariance, drift := linalg.New(columns, columns), linalg.New(columns, columns)
		format := quantblock.Lookup(gguf.Q4_0)
		inputs.Set(pool, x, columns, slices.Repeat([]float32{1}, tokens))
		errors.Set(pool, drifts, columns, slices.Repeat([]float32{0.25}, tokens))
		covariance.AddGram(pool, &inputs)
		drift.AddProduct(pool, &errors, &inputs)
		covariance.Settle()
		drift.Settle()
		covariance.Mirror(pool)
		damping := gptq.NewDamping(covariance, columns, 1, 0.1, 0)
		f := must((&gptq.Factorer{Pool: pool, Queue: q}).Factor(covariance, damping, format.Runs()))
		read := func(first, count int, dst []float32) error {
			copy(dst, weights[first*columns:][:count*columns])
			return nil
		}
		problem := gptq.Problem{Format: format, Rows: rows, Drift: drift, Aim: 0.7, Read: read}
		return covariance, must(f.Round(t.Context(), pool, problem))
	}
	if simd.HasBytes() || simd.HasInt16() { // its samples are rounded to integers
		defer simd.Use(simd.Current())
		simd.Use(simd.Go)
	}
	gotSums, got := round(openQueue(t))
	wantSums, want := round(nil)
	agree(t, "the covariance", gotSums.Panel(32, 0, columns), wantSums.Panel(32, 0, columns), 1e-5)
	same, size := 0, gguf.Q4_0.RowBytes(columns)
	for at := 0; at < len(want.Data); at += size {
		if bytes.Equal(got.Data[at:][:size], want.Data[at:][:size]) {
			same++
		}
	}
	if ratio := got.Loss / want.Loss; same < rows*3/4 || !(ratio > 0.99 && ratio < 1.01) {
		t.Errorf("%d of %d rows are the CPU's, and the loss is %g times its", same, rows, ratio)
	}
}

func TestBenchKernelsChecksAndTimes(t *testing.T) {
	gpus(t)
	result := must(kernelbench.Run(t.Context(), kernelbench.Options{
		Settings: onGPU, Types: []string{"Q4_K"}, Shapes: []string{"64x256"}, Tokens: []int{1},
		Repetitions: 1, Footprint: 1 << 14,
	}))
	row, l := result.Results[0], result.Limits
	if row.Device != gpus(t)[0].String() || min(row.Share, l.Memory, l.Integer, l.Float) <= 0 {
		t.Errorf("the result is %+v", result)
	}
}
