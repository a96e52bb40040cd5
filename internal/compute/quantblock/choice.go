package quantblock

import "github.com/zenlm/zq/internal/compute/simd"

// candidate moves a fitted grid to one that a block can store: the step by shift
// notches and then times factor, and the minimum by minShift notches from the one
// that suits that step. A notch is one integer of a group's scale or minimum.
type candidate struct{ factor, shift, minShift float32 }

// What a notch is where scales are floats: a share of the step.
const stepNotch, minNotch = 0.025, 0.125

func combine(factors, shifts, minShifts []float32) (all []candidate) {
	for _, factor := range factors {
		for _, shift := range shifts {
			for _, minShift := range minShifts {
				all = append(all, candidate{factor, shift, minShift})
			}
		}
	}
	return all
}

var (
	one, zero, nearby = []float32{1}, []float32{0}, []float32{0, -1, 1, -2, 2}

	nearbySymmetric = combine(one, nearby, zero)
	nearbyOffset    = combine(one, nearby, []float32{-0.5, 0.5})
	wideSymmetric   = combine([]float32{1, -1}, []float32{0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6}, zero)
	wideOffset      = combine(one, nearby, nearby)
)

// nearbyCandidates only make up for the rounding of the scales, so half-precision scales need none.
func (g *Grid) nearbyCandidates() []candidate {
	switch {
	case g.BF16Scale:
		return octaves
	case g.Groups() == 1:
		return nil
	case g.HasMin:
		return nearbyOffset
	}
	return nearbySymmetric
}

// wideCandidates are for error feedback, which the fit knows nothing of.
func (g *Grid) wideCandidates() []candidate {
	switch {
	case g.BF16Scale:
		return octaves
	case g.HasMin:
		return wideOffset
	}
	return wideSymmetric
}

// propose puts a candidate's grid into the trial, and its integers into scales and mins.
func (e *Encoder) propose(fitted *fit, c candidate, scales, mins *simd.Lanes) {
	f, trial := e.Format, &e.fitter.trial
	suitedMin := func(lane int) float32 {
		return fitted.min[lane] + float32((trial.Step[lane]-fitted.step[lane])*fitted.meanQ[lane])
	}
	trial.Min = simd.Lanes{}
	if f.Groups() == 1 {
		for lane, step := range &fitted.step {
			trial.Step[lane] = c.factor * step * (1 + c.shift*stepNotch)
		}
		if !f.BF16Scale {
			trial.Step = toHalfPrecision(trial.Step)
		}
		if f.HasMin {
			for lane, step := range &trial.Step {
				trial.Min[lane] = suitedMin(lane) + c.minShift*minNotch*step
			}
			trial.Min = toHalfPrecision(trial.Min)
		}
		return
	}
	low, high := float32(f.ScaleLow), float32(f.ScaleHigh)
	for lane, step := range &fitted.step {
		scales[lane] = simd.Nearest(c.factor*(float32(step*e.perD[lane])+c.shift), low, high)
		trial.Step[lane] = float32(e.d[lane] * scales[lane])
		if f.HasMin {
			mins[lane] = simd.Nearest(float32(suitedMin(lane)*e.perDMin[lane])+c.minShift, 0, high)
			trial.Min[lane] = e.dMin[lane] * mins[lane]
		}
	}
}

// choice is the best candidate so far for each lane.
type choice [5]simd.Lanes

// The parts of a choice.
const (
	chosenLoss = iota
	chosenStep
	chosenMin
	chosenScales
	chosenMins
)

// newChoice starts from the block's own scales, which are right if it is one group.
func (e *Encoder) newChoice() choice {
	c := choice{chosenStep: e.d, chosenMin: e.dMin}
	for lane := range simd.Width {
		c[chosenLoss][lane], c[chosenScales][lane], c[chosenMins][lane] = unbeaten, 1, 1
	}
	return c
}

func (c *choice) consider(trial *simd.Trial, scales, mins *simd.Lanes) {
	other := choice{trial.Loss, trial.Step, trial.Min, *scales, *mins}
	simd.KeepBetter(c[:], other[:])
}

func (e *Encoder) adopt(group int, c *choice) {
	if e.Format.Groups() == 1 {
		e.d, e.dMin = c[chosenStep], c[chosenMin]
	}
	e.scales[group], e.mins[group] = c[chosenScales], c[chosenMins]
	e.groups[group] = groupGrid{step: c[chosenStep], min: c[chosenMin], inverse: inverses(c[chosenStep])}
}

func inverses(values simd.Lanes) simd.Lanes {
	for lane, v := range values {
		values[lane] = simd.Inverse(v)
	}
	return values
}
