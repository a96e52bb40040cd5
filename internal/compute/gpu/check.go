package gpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

type checkKey struct {
	gpu  *cuda.GPU
	what any
}

var passed sync.Map

// Once runs a check unless it has passed on a GPU in this process.
func Once(gpu *cuda.GPU, what any, check func() error) error {
	if _, ok := passed.Load(checkKey{gpu, what}); ok {
		return nil
	}
	err := check()
	if err == nil {
		passed.Store(checkKey{gpu, what}, true)
	}
	return err
}

// Agree returns an error unless the GPU's values are the CPU's, to a share of the largest.
func Agree(got, want []float32, share float64) error {
	largest := 0.0
	for _, v := range want {
		largest = max(largest, math.Abs(float64(v)))
	}
	for i, v := range want {
		if !(math.Abs(float64(got[i]-v)) <= share*largest) {
			return fmt.Errorf("value %d is %g, and on the CPU %g", i, got[i], v)
		}
	}
	return nil
}

// Check compares all kernels of a type with the CPU's, on their first use.
func (q *Queue) Check(t gguf.Type) error { return q.check(t, layouts[t], 1e-4) }

// roundedShare is how far off a sum of products in bfloat16 may be, as a share of the largest.
const roundedShare = 1e-2

func (q *Queue) check(t gguf.Type, l *layout, share float64) error {
	return Once(q.GPU, l, func() error {
		const rows, columns, tokens = 40, 512, wideSlots - 1
		pool, random := parallel.NewPool(1), rand.New(rand.NewPCG(1, 1))
		defer pool.Close()
		stored := quantblock.Random(random, t, rows, columns)
		here, err := matmul.Pack(pool, t, rows, columns, func(first, _ int, _ *[]byte) ([]byte, error) {
			return stored[first*t.RowBytes(columns):], nil
		})
		if err != nil {
			return err
		}
		there := here.Clone()
		q.take([]*matmul.Matrix{there}, l)
		x, want := ExactInputs(random, tokens*columns), make([]float32, tokens*rows)
		matmul.NewMultiplier(pool).Multiply(x, matmul.Product{Matrix: here, Out: want})
		wrong := q.checkProducts(Of(there), x, want, share)
		if q.err == nil && wrong != nil {
			return fmt.Errorf("%s fails the self-check of %s, so use --device cpu and report it: %w", q.GPU, t, wrong)
		}
		return q.err
	})
}

// checkProducts goes through the staged, the wide, the narrow and the lone kernel.
func (q *Queue) checkProducts(w *Weights, x, want []float32, share float64) error {
	multiply := func(tokens int) []float32 {
		got := make([]float32, tokens*w.rows)
		q.Fill(&q.hostOutputs, got) // so that no earlier result passes for this one
		w.Multiply(x[:tokens*w.columns], got, false)
		return got
	}
	all := len(want) / w.rows
	q.stagesAll = true
	first := multiply(all)
	q.stagesAll = false
	for _, tokens := range []int{all, 3, 1} {
		if got := multiply(tokens); !slices.Equal(got, first[:len(got)]) {
			return fmt.Errorf("a batch of %d gets other bits from another kernel", tokens)
		}
	}
	return Agree(first, want, share)
}

// ExactInputs returns values that round to bytes in the same way on any device: none is near a tie.
func ExactInputs(random *rand.Rand, count int) []float32 {
	x := make([]float32, count)
	for i := range x {
		x[i] = (float32(random.IntN(253)-126) + random.Float32()/2 - 0.25) / 100
		if i%32 == 0 {
			x[i] = 1.27
		}
	}
	return x
}
