package quantblock

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

// correlatedMetric is that of inputs which each follow those that lie some places
// later. Its order is shuffled as far as the format allows.
func correlatedMetric(random *rand.Rand, f *Format, distances ...int) *Metric {
	m := &Metric{Columns: make([]int, f.Size), Weights: make([]float32, f.Size), Spread: make([]float32, f.Size*f.Size)}
	for place := range f.Size {
		m.Columns[place], m.Weights[place] = place, 1/float32(1+random.IntN(3))
		for _, distance := range distances {
			if place+distance < f.Size {
				m.Spread[place*f.Size+place+distance] = float32(2*random.IntN(2)-1) * 0.8 / float32(len(distances))
			}
		}
	}
	runs := f.Runs()
	for i, length := range runs[1:] {
		for outer := range slices.Chunk(m.Columns, runs[i]) {
			parts := slices.Collect(slices.Chunk(slices.Clone(outer), length))
			random.Shuffle(len(parts), func(a, b int) { parts[a], parts[b] = parts[b], parts[a] })
			copy(outer, slices.Concat(parts...))
		}
	}
	return m
}

// metricLoss follows the definition of Metric, for rows of one block.
func metricLoss(m *Metric, x, decoded []float32) (loss float64) {
	size := len(m.Columns)
	for first := 0; first < len(x); first += size {
		errors := make([]float64, size)
		for place, column := range m.Columns {
			errors[place] += float64(x[first+column] - decoded[first+column])
			loss += float64(m.Weights[place]) * errors[place] * errors[place]
			for later := place + 1; later < size; later++ {
				errors[later] -= errors[place] * float64(m.Spread[place*size+later])
			}
		}
	}
	return loss
}

// roundWithFeedback takes simd.Width rows of one block, and returns them decoded.
func roundWithFeedback(t *testing.T, f *Format, r Rounder, m *Metric, x []float32) []float32 {
	t.Helper()
	lanes, data, decoded := make([]simd.Lanes, f.Size), make([]byte, f.Type.BlockBytes()), make([]float32, len(x))
	for place, column := range m.Columns {
		for lane := range simd.Width {
			lanes[place][lane] = x[lane*f.Size+column]
		}
	}
	r.RoundBlock(lanes, m)
	for lane := range simd.Width {
		r.Pack(lane, data)
		if err := Decode(f.Type, data, decoded[lane*f.Size:][:f.Size]); err != nil {
			t.Fatal(err)
		}
	}
	return decoded
}

// Round to nearest is given the true diagonal of the loss as its importance.
func TestFeedbackLosesLessOnCorrelatedInputs(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(7, 7))
		for _, f := range formats {
			m, r := correlatedMetric(random, f, 9), f.NewRounder()
			importance, zeros := make([]float32, f.Size), make([]float32, f.Size)
			for place, column := range m.Columns {
				for size := float32(1); place < f.Size; place, size = place+9, size*0.64 {
					importance[column] += size * m.Weights[place]
				}
			}
			var with, without float64
			for range MaxSize / f.Size {
				x := simdtest.Bell(random, simd.Width*f.Size)
				copy(x, zeros)
				_, nearest := roundTrip(t, f.Type, x, f.Size, importance)
				fed := roundWithFeedback(t, f, r, m, x)
				with, without = with+metricLoss(m, x, fed), without+metricLoss(m, x, nearest)
				if simd.Magnitude(fed[:f.Size]) != 0 {
					t.Errorf("%s does not keep zeros", f.Type)
				}
			}
			if !(with < 0.75*without) {
				t.Errorf("%s: feedback takes the loss only from %g to %g", f.Type, without, with)
			}
		}
	})
}

// With the only correlation inside cells, any gain comes from their own metric.
func TestCellsAreChosenUnderTheirOwnMetric(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 8))
	for _, f := range formats {
		if f.book == nil {
			continue
		}
		m := correlatedMetric(random, f)
		diagonal := &Metric{Columns: m.Columns, Weights: slices.Clone(m.Weights), Spread: slices.Clone(m.Spread)}
		for place := 0; place < f.Size; place += 2 {
			m.Spread[place*f.Size+place+1] = 0.8
			diagonal.Weights[place] += 0.64 * m.Weights[place+1]
		}
		x := simdtest.Bell(random, simd.Width*f.Size)
		full := metricLoss(m, x, roundWithFeedback(t, f, f.NewRounder(), m, x))
		if blind := metricLoss(m, x, roundWithFeedback(t, f, f.NewRounder(), diagonal, x)); !(full < 0.95*blind) {
			t.Errorf("%s: the cells' metric takes the loss only from %g to %g", f.Type, blind, full)
		}
	}
}

func TestFeedbackStaysFiniteOnHardBlocks(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(9, 9))
		for _, f := range formats {
			m, x := correlatedMetric(random, f, 1, 9), simdtest.Bell(random, simd.Width*f.Size)
			for place := range m.Weights {
				m.Weights[place] = 1e-12
			}
			m.Weights[3] = 1
			for lane, size := range []float32{0, 1e-44, 1e-30, 1e-11, 1e4, 1e9, 1e30, math.MaxFloat32 / 8} {
				simd.Affine(x[lane*f.Size:][:f.Size], x[lane*f.Size:], 0, size)
				x[(8+lane)*f.Size+7] = size
			}
			if largest := simd.Magnitude(roundWithFeedback(t, f, f.NewRounder(), m, x)); !(largest <= math.MaxFloat32) {
				t.Errorf("%s decodes to %g", f.Type, largest)
			}
		}
	})
}
