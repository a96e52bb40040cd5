package simd_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

type cell = [simd.Cell]simd.Lanes

func randomCell(random *rand.Rand) (x, weights cell) {
	for column := range x {
		x[column] = simd.Lanes(simdtest.Bell(random, simd.Width))
		for lane := range simd.Width {
			weights[column][lane] = float32(1 + random.IntN(9))
		}
	}
	return x, weights
}

func TestNearestEqualsTryingEveryEntry(t *testing.T) {
	levels := [8]float32{1, 3, 5, 7, 9, 11, 13, 16}
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 3))
		for trial := range 20 {
			columns, base, size := 8, 3, 6561
			if trial%2 == 1 {
				columns, base, size = 4, 8, 4096
			}
			entries := append(random.Perm(size)[:300], 0, size-1)
			slices.Sort(entries)
			x, weights := randomCell(random)
			weights[2][0] = 1e9 // which must leave the other columns a say
			step := simd.Lanes(slices.Repeat([]float32{1.2 / float32(base)}, simd.Width))
			var signs, q cell
			var sums [3]simd.Lanes
			simd.Signs(&signs, &x, &weights, true)
			target := simd.Target{X: &x, Weights: &weights, Signs: &signs, Step: &step, Levels: &levels}
			new(simd.Search).Nearest(simd.NewCodebook(columns, entries), &target, &q, &sums)

			for lane := range simd.Width {
				var want [3]float64
				for first := 0; first < simd.Cell; first += columns {
					least, chosen := math.Inf(1), math.NaN()
					for _, entry := range entries {
						loss, same := 0.0, true
						for column := first; column < first+columns; column, entry = column+1, entry/base {
							level := levels[entry%base] * signs[column][lane]
							r := float64(x[column][lane]) - float64(step[lane])*float64(level)
							loss, same = loss+float64(weights[column][lane])*r*r, same && level == q[column][lane]
						}
						least = min(least, loss)
						if same {
							chosen = loss
						}
					}
					if !(chosen < least+0.01) {
						t.Fatalf("%d columns, lane %d: the chosen entry loses %g, and the best %g",
							columns, lane, chosen, least)
					}
				}
				for column := range q {
					w, level := float64(weights[column][lane]), float64(q[column][lane])
					r := float64(x[column][lane]) - float64(step[lane])*level
					want = [3]float64{want[0] + w*r*r, want[1] + w*r*level, want[2] + w*level*level}
				}
				for i := range want {
					if !near(sums[i][lane], want[i], 1e-3) {
						t.Fatalf("%d columns, lane %d: sum %d is %g, want %g", columns, lane, i, sums[i][lane], want[i])
					}
				}
			}
		}
	})
}

func TestSignsFlipTheCheapestColumn(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		x, weights := randomCell(rand.New(rand.NewPCG(4, 4)))
		var free, even cell
		simd.Signs(&free, &x, &weights, false)
		simd.Signs(&even, &x, &weights, true)
		for lane := range simd.Width {
			var costs []float64
			product := 1.0
			for column := range x {
				costs = append(costs, math.Abs(float64(x[column][lane]*weights[column][lane])))
				product *= float64(x[column][lane])
			}
			for column, cost := range costs {
				sign := float32(math.Copysign(1, float64(x[column][lane])))
				flipped := product < 0 && cost == slices.Min(costs)
				if free[column][lane] != sign || (even[column][lane] == -sign) != flipped {
					t.Errorf("lane %d, column %d: signs %g and %g for %g",
						lane, column, free[column][lane], even[column][lane], x[column][lane])
				}
			}
		}
	})
}

func TestLadderRoundsToTheNearestRung(t *testing.T) {
	rungs := []int8{-127, -100, -80, -61, -40, -30, -21, -9, 0, 1, 20, 33, 50, 70, 91, 127}
	ladder := simd.NewLadder(rungs)
	simdtest.EachLevel(t, func(t *testing.T) {
		ones := simd.Lanes(slices.Repeat([]float32{1}, simd.Width))
		for v := float32(-140); v < 140; v += 0.25 {
			index := 0
			for i, rung := range rungs {
				if math.Abs(float64(v)-float64(rung)) < math.Abs(float64(v)-float64(rungs[index])) {
					index = i
				}
			}
			trial := simd.Trial{Step: ones, Ladder: ladder}
			trial.Run([]simd.Lanes{{11: v}}, []simd.Lanes{ones}, 0, 0)
			rung, got := ladder.Nearest(v)
			if int(got) != index || rung != float32(rungs[index]) || trial.Q[11] != rung {
				t.Fatalf("%g goes to %g, and in a trial to %g, want %d", v, rung, trial.Q[11], rungs[index])
			}
		}
	})
}
