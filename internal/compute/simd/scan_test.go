package simd_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func TestScanFollowsItsFormula(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		for _, c := range []struct {
			rows, columns int
			erase         float32
		}{{2, 32, 0}, {128, 32, 0.1}, {16, 7, 0.3}, {5, 32, 0.3}, {64, 16, 0}} {
			f := simd.ScanFactors{Decay: 0.9, Rate: 0.4, Erase: c.erase, Gain: 0.2, Skip: 1.5}
			state := simdtest.Bell(random, c.rows*simd.ScanStrip)
			query, key := simdtest.Bell(random, c.rows), simdtest.Bell(random, c.rows)
			value := simdtest.Bell(random, c.columns)
			out, next := make([]float32, c.columns), make([]float32, len(state))
			simd.Scan(out, next, state, query, key, value, f)
			for column, v := range value {
				change, want := float64(f.Rate*v), float64(f.Skip*v)
				for row, k := range key {
					change -= float64(f.Erase * k * state[row*simd.ScanStrip+column])
				}
				for row, k := range key {
					at := row*simd.ScanStrip + column
					cell := float64(f.Decay*state[at]) + float64(k)*change
					want += float64(f.Gain*query[row]) * cell
					if !(math.Abs(float64(next[at])-cell) < 1e-4) {
						t.Fatalf("%v: the state has %g at %d, want %g", c, next[at], at, cell)
					}
				}
				if !(math.Abs(float64(out[column])-want) < 1e-4) {
					t.Fatalf("%v: output %d is %g, want %g", c, column, out[column], want)
				}
			}
		}
	})
}

func TestTheElementwiseKernelsOfHybrids(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		x := append([]float32{0, 1e-30, -200, 200}, simdtest.Bell(random, 33)...)
		y, sigmoids := simdtest.Bell(random, len(x)), make([]float32, len(x))
		sums, squares := slices.Clone(y), slices.Clone(x)
		simd.MultiplyAdd(sums, x, y)
		simd.Sigmoid(sigmoids, x)
		simd.SquaredReLU(squares)
		for i, v := range x {
			got := []float32{sums[i], sigmoids[i], squares[i]}
			sigmoid := float32(1 / (1 + math.Exp(float64(-v))))
			for kernel, want := range []float32{y[i] + v*y[i], sigmoid, max(v, 0) * v} {
				if !(math.Abs(float64(got[kernel]-want)) < 1e-6*max(1, math.Abs(float64(want)))) {
					t.Errorf("kernel %d gives %g for %g, want %g", kernel, got[kernel], v, want)
				}
			}
		}
	})
}
