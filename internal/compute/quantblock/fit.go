package quantblock

import (
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
)

// Every product in this package that feeds a sum is wrapped in float32(). That
// forbids the compiler to fuse the two, which would change the bytes on arm64.

// The searches' candidates. A slack s stretches the values' range over s more
// steps than the grid has, so a positive one clips and a negative one leaves room.
var (
	stepSlack   = []float32{0, -0.2, 0.2, -0.4, 0.4, -0.6, 0.6, -0.8, 0.8, -1, 1}
	rangeSlack  = []float32{0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1, 1}
	ladderSlack = []float32{0, -8, 8, -16, 16, 24, 32}
	scaleSlack  = []float32{0, -0.25, 0.25, -0.5, 0.5}
)

const unbeaten = math.MaxFloat32

// fit is a grid step × q - min for each lane, with its weighted loss.
type fit struct {
	step, min, loss    simd.Lanes
	sumW, sumQQ, meanQ simd.Lanes
}

// fitter searches for the grid that suits some values best. It rounds them to
// each candidate, and refits step and minimum to those integers by least squares.
type fitter struct {
	x, weights []simd.Lanes
	low, high  float32 // the range of q
	simd.Summary
	trial simd.Trial
	best  fit
}

func (s *fitter) fitGroup(f *Format, x, weights []simd.Lanes) {
	low, high := f.reach()
	s.start(x, weights, low, high, f.ladder)
	switch {
	case f.HasMin:
		s.searchRanges(f.Groups() > 1)
	case f.ladder != nil:
		s.searchSteps(ladderSlack)
	default:
		s.searchSteps(stepSlack)
	}
}

func (s *fitter) start(x, weights []simd.Lanes, low, high int, ladder *simd.Ladder) {
	s.trial.Ladder = ladder
	s.x, s.weights, s.low, s.high = x, weights, float32(low), float32(high)
	s.Of(x, weights)
	s.best = fit{sumW: s.Weight}
	for lane := range s.best.loss {
		s.best.loss[lane] = unbeaten
	}
}

// searchSteps fits a grid through zero. The value of largest magnitude goes near
// one end of the grid or, where it has two, the other.
func (s *fitter) searchSteps(slacks []float32) {
	var extreme simd.Lanes
	for lane, v := range s.Largest {
		extreme[lane] = v
		if -s.Smallest[lane] > v {
			extreme[lane] = s.Smallest[lane]
		}
	}
	best := simd.StepFit{Loss: s.best.loss}
	s.trial.Min = simd.Lanes{}
	try := func(steps *simd.Lanes, factor float32) {
		simd.Affine(s.trial.Step[:], steps[:], 0, factor)
		s.trial.Run(s.x, s.weights, s.low, s.high)
		best.Refit(&s.trial)
	}
	for _, end := range [2]float32{s.low, s.high} {
		if end == 0 {
			continue
		}
		for _, slack := range slacks {
			if end < 0 {
				slack = -slack
			}
			try(&extreme, 1/(end+slack))
		}
	}
	try(&best.Step, 1)
	s.best.loss, s.best.step, s.best.sumQQ = best.Loss, best.Step, best.QQ
}

// searchRanges fits a grid with a minimum, with each candidate lined up at the
// least value and then at the greatest. The K formats' grids cannot start above zero.
func (s *fitter) searchRanges(includeZero bool) {
	if includeZero {
		for lane, v := range s.Smallest {
			s.Smallest[lane] = min(v, 0)
		}
	}
	for _, slack := range rangeSlack {
		perStep := 1 / (s.high + slack)
		for lane, smallest := range &s.Smallest {
			s.trial.Step[lane], s.trial.Min[lane] = (s.Largest[lane]-smallest)*perStep, -smallest
		}
		s.tryRange(includeZero)
		if slack == 0 {
			continue
		}
		for lane, step := range &s.trial.Step {
			s.trial.Min[lane] -= float32(step * slack)
		}
		s.tryRange(includeZero)
	}
	for range 2 {
		s.trial.Step, s.trial.Min = s.best.step, s.best.min
		s.tryRange(includeZero)
	}
}

func (s *fitter) tryRange(includeZero bool) {
	// When one weight dwarfs the rest, the two unknowns are nearly one. Damping
	// keeps the change small where rounding errors would decide it.
	const damping = 1 + 0x1p-14
	t, best := &s.trial, &s.best
	t.Run(s.x, s.weights, s.low, s.high)
	for lane := range simd.Width {
		sumW, sumQQ := float32(best.sumW[lane]*damping), float32(t.QQ[lane]*damping)
		sumQ, sumR, sumRQ := t.Q[lane], t.R[lane], t.RQ[lane]
		if sumW <= 0 {
			continue
		}
		meanQ := sumQ / sumW
		var stretch float32 // the change in the step; lift is that in -min
		if spread := sumQQ - float32(meanQ*sumQ); spread > 0 {
			stretch = (sumRQ - float32(meanQ*sumR)) / spread
		}
		lift := sumR/sumW - float32(stretch*meanQ)
		if includeZero && lift > t.Min[lane] {
			stretch, lift = 0, t.Min[lane]
			if sumQQ > 0 {
				stretch = (sumRQ - float32(lift*sumQ)) / sumQQ
			}
		}
		loss := t.Loss[lane] +
			float32(stretch*(float32(stretch*sumQQ)+float32(lift*sumQ)-sumRQ-sumRQ)) +
			float32(lift*(float32(lift*sumW)+float32(stretch*sumQ)-sumR-sumR))
		if loss < best.loss[lane] && t.Step[lane]+stretch >= 0 {
			best.loss[lane], best.step[lane], best.min[lane] = loss, t.Step[lane]+stretch, t.Min[lane]-lift
			best.sumQQ[lane], best.meanQ[lane] = sumQQ, meanQ
		}
	}
}
