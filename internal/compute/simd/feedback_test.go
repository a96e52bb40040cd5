package simd_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func bellLanes(random *rand.Rand, count int) []simd.Lanes {
	lanes := make([]simd.Lanes, count)
	for i := range lanes {
		copy(lanes[i][:], simdtest.Bell(random, simd.Width))
	}
	return lanes
}

// feedback is some columns, with the factors by which each one's error reaches the later ones.
type feedback struct {
	x               []simd.Lanes
	weights, spread []float32
	stride          int
}

func newFeedback(random *rand.Rand, columns int) feedback {
	f := feedback{x: bellLanes(random, columns), stride: columns + 3}
	f.weights, f.spread = simdtest.Bell(random, columns), simdtest.Bell(random, columns*f.stride)
	simd.Affine(f.weights, f.weights, 6, 0.1)
	simd.Affine(f.spread, f.spread, 0, 0.1)
	return f
}

// lane rounds the first columns of one lane in float64. It returns all columns as they were met, and the loss.
func (f feedback) lane(lane, count int, errorOf func(column int, v float64) float64) (met []float64, loss float64) {
	for column := range f.x {
		met = append(met, float64(f.x[column][lane]))
	}
	for column := range count {
		e := errorOf(column, met[column])
		loss += float64(f.weights[column]) * e * e
		for later := column + 1; later < len(met); later++ {
			met[later] -= e * float64(f.spread[column*f.stride+later])
		}
	}
	return met, loss
}

func wantNear(t *testing.T, what string, got float32, want float64) {
	t.Helper()
	if !(math.Abs(float64(got)-want) < 1e-4*(1+math.Abs(want))) {
		t.Fatalf("%s is %g, want %g", what, got, want)
	}
}

func TestFeedPassesEachErrorOn(t *testing.T) {
	even := []int8{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}
	uneven := []int8{-30, -21, -14, -9, -6, -4, -2, -1, 1, 2, 3, 5, 8, 13, 20, 29}
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(5, 6))
		for round, columns := range []int{2, 2, 16, 16, 32, 32} {
			f, rungs := newFeedback(random, columns), even
			trial := simd.Trial{Min: bellLanes(random, 1)[0]}
			for lane := range trial.Step {
				trial.Step[lane] = 0.1 + float32(lane)/50
			}
			if round%2 == 1 {
				rungs, trial.Ladder = uneven, simd.NewLadder(uneven)
			}
			got := slices.Clone(f.x)
			trial.Feed(got, f.weights, f.spread, f.stride, -8, 7)
			for lane := range simd.Width {
				met, loss := f.lane(lane, columns, func(_ int, v float64) float64 {
					least := math.Inf(1)
					for _, rung := range rungs {
						e := v + float64(trial.Min[lane]) - float64(trial.Step[lane])*float64(rung)
						if math.Abs(e) < math.Abs(least) {
							least = e
						}
					}
					return least
				})
				wantNear(t, "the loss", trial.Loss[lane], loss)
				for column, want := range met {
					wantNear(t, "a column", got[column][lane], want)
				}
			}
		}
	})
}

func TestSettlePassesACellsErrorsOn(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(7, 8))
		for _, columns := range []int{simd.Cell, simd.Cell + 1, 4 * simd.Cell} {
			f, q := newFeedback(random, columns), bellLanes(random, simd.Cell)
			step, before := bellLanes(random, 1)[0], bellLanes(random, 1)[0]
			got, gotLoss := slices.Clone(f.x), before
			simd.Settle(got, (*[simd.Cell]simd.Lanes)(q), &step, f.weights, f.spread, f.stride, &gotLoss)
			for lane := range simd.Width {
				errorOf := func(column int, v float64) float64 { return v - float64(step[lane]*q[column][lane]) }
				met, loss := f.lane(lane, simd.Cell, errorOf)
				wantNear(t, "the loss", gotLoss[lane], float64(before[lane])+loss)
				for column, want := range met {
					if column < simd.Cell {
						want = errorOf(column, want)
					}
					wantNear(t, "a column", got[column][lane], want)
				}
			}
		}
	})
}
