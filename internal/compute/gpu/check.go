package gpu

import (
	"fmt"
	"math"
	"math/rand/v2"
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

// Check compares both kernels of a type with the CPU's, on their first use.
func (q *Queue) Check(t gguf.Type) error { return q.check(t, layouts[t], 1e-4) }

// roundedShare is how far off a sum of products in bfloat16 may be, as a share of the largest.
const roundedShare = 1e-2

func (q *Queue) check(t gguf.Type, l *layout, share float64) error {
	return Once(q.GPU, l, func() error {
		const rows, columns = 40, 512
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
		for _, tokens := range []int{3, wideSlots - 1} {
			x := ExactInputs(random, tokens*columns)
			got, want := make([]float32, tokens*rows), make([]float32, tokens*rows)
			matmul.NewMultiplier(pool).Multiply(x, matmul.Product{Matrix: here, Out: want})
			Of(there).Multiply(x, got, false)
			if q.err != nil {
				return q.err
			}
			if err := Agree(got, want, share); err != nil {
				return fmt.Errorf("%s fails the self-check of %s, so use --device cpu and report it: %w", q.GPU, t, err)
			}
		}
		return nil
	})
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
