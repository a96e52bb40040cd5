package simd

import "math"

// Like Trial.Run, the kernels here give the same bits at every level and on every processor.

// StepFit is the best grid through zero so far. The assembly relies on the order of the fields.
type StepFit struct {
	Loss, Step, QQ Lanes
}

// Refit moves each step of a trial to the least loss for its integers, and keeps it
// where that beats the best.
func (best *StepFit) Refit(t *Trial) {
	if isNative() {
		refitStepVector(&best.Loss[0], &t.Step[0])
		return
	}
	for lane, sumQQ := range &t.QQ {
		var change float32
		if sumQQ > 0 {
			change = t.RQ[lane] / sumQQ
		}
		if loss := t.Loss[lane] - float32(change*t.RQ[lane]); loss < best.Loss[lane] {
			best.Loss[lane], best.Step[lane], best.QQ[lane] = loss, t.Step[lane]+change, sumQQ
		}
	}
}

// Summary is the range of some values, and the sum of their weights.
type Summary struct {
	Smallest, Largest, Weight Lanes
}

// Of sums up one or more columns.
func (s *Summary) Of(x, weights []Lanes) {
	weights = weights[:len(x)]
	if isNative() {
		summarizeVector(&s.Smallest[0], &x[0][0], &weights[0][0], len(x))
		return
	}
	*s = Summary{Smallest: x[0], Largest: x[0]}
	for i := range x {
		for lane, v := range &x[i] {
			if v < s.Smallest[lane] { // unlike min, this leaves the first of two zeros
				s.Smallest[lane] = v
			}
			if v > s.Largest[lane] {
				s.Largest[lane] = v
			}
			s.Weight[lane] += weights[i][lane]
		}
	}
}

// Weigh clips x to ±limit, and sets weights to importance × sqrt(share × Σx² + x²).
func Weigh(weights, x []Lanes, importance []float32, limit, share float32) {
	weights, importance = weights[:len(x)], importance[:len(x)]
	if isNative() {
		weighVector(&weights[0][0], &x[0][0], &importance[0], len(x), limit, share)
		return
	}
	for lane := range Width {
		var squares float32
		for i := range x {
			v := min(max(x[i][lane], -limit), limit)
			x[i][lane] = v
			squares += float32(v * v)
		}
		floor := float32(squares*share) + 0x1p-60 // so that zeros have some weight
		for i := range x {
			v := x[i][lane]
			weights[i][lane] = importance[i] * float32(math.Sqrt(float64(floor+float32(v*v))))
		}
	}
}
