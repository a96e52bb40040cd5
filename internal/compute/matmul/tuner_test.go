package matmul

import "testing"

func TestTheFasterWayWinsAmongUnlikeProducts(t *testing.T) {
	for _, gain := range []float64{0.95, 1.05} {
		for _, rates := range [][]float64{{1, 3}, {1, 2, 1, 9}} {
			var tuner tuner
			for i := range trials {
				rate := rates[i%len(rates)]
				if tuner.prefetches() {
					rate *= gain
				}
				tuner.record(rate)
			}
			if tuner.prefetches() != (gain > 1) {
				t.Errorf("with a gain of %g among the rates %v, prefetching is %t", gain, rates, tuner.prefetches())
			}
		}
	}
}
