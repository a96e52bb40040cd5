package quantblock

import (
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
)

// Encoder rounds one block in each of simd.Width rows, a row to a lane. Its
// steps are separate so that a caller may change the values between them, as
// error feedback does: Begin for the block, then ChooseScales for a group before
// Round for that group's columns, in any order; then Pack.
//
// Values and weights are column-major: x[column][row]. Weights are positive. The
// format must have no codebook.
type Encoder struct {
	Format *Format

	d, dMin       simd.Lanes // exact in half precision
	perD, perDMin simd.Lanes // their inverses
	scales, mins  [MaxGroups]simd.Lanes
	groups        [MaxGroups]groupGrid
	codes         [MaxSize][simd.Width]uint8

	fits   [MaxGroups]fit // of each group, before its scales are rounded
	fitter fitter
	packed Block
}

// reach is the range of integers to round to. The kernels of llama.cpp do not take -128.
func (f *Format) reach() (low, high int) {
	low, high = f.Range()
	return max(low, -127), high
}

// groupGrid is what a group's chosen scales come to.
type groupGrid struct {
	step, inverse, min simd.Lanes
}

// Begin starts a block, and fixes its half-precision scales.
func (e *Encoder) Begin(x, weights []simd.Lanes) {
	f := e.Format
	if f.BF16Scale {
		e.d = octaveSteps(x[:f.Size])
		e.fits[0].step = e.d
		return
	}
	groups := f.Groups()
	for g := range groups {
		e.fitter.fitGroup(f, x[g*f.Group:][:f.Group], weights[g*f.Group:][:f.Group])
		e.fits[g] = e.fitter.best
	}
	if groups == 1 {
		e.d, e.dMin = toHalfPrecision(e.fits[0].step), toHalfPrecision(e.fits[0].min)
		return
	}
	// The groups' steps are themselves values to be rounded to a grid, and the
	// loss's curvature says how much each matters. So are their minimums.
	for g := range groups {
		e.scales[g], e.mins[g] = e.fits[g].step, e.fits[g].sumQQ
	}
	e.d = e.fitScales(e.scales[:groups], e.mins[:groups])
	if f.HasMin {
		for g := range groups {
			e.scales[g], e.mins[g] = e.fits[g].min, e.fits[g].sumW
		}
		e.dMin = e.fitScales(e.scales[:groups], e.mins[:groups])
	}
	e.perD, e.perDMin = inverses(e.d), inverses(e.dMin)
}

func (e *Encoder) fitScales(values, weights []simd.Lanes) simd.Lanes {
	e.fitter.start(values, weights, e.Format.ScaleLow, e.Format.ScaleHigh, nil)
	e.fitter.searchSteps(scaleSlack)
	return toHalfPrecision(e.fitter.best.step)
}

func toHalfPrecision(values simd.Lanes) simd.Lanes {
	if simd.Magnitude(values[:]) > simd.MaxHalf {
		for lane, v := range values {
			values[lane] = min(max(v, -simd.MaxHalf), simd.MaxHalf)
		}
	}
	var halves [2 * simd.Width]byte
	simd.ToHalves(halves[:], values[:])
	simd.FromHalves(values[:], halves[:])
	return values
}

// ChooseScales fixes one group's integer scale and minimum, given its columns. It
// tries those round the fitted grid, and keeps the least true loss.
func (e *Encoder) ChooseScales(group int, x, weights []simd.Lanes) {
	f, trial := e.Format, &e.fitter.trial
	low, high := f.reach()
	trial.Ladder = f.ladder
	var scales, mins simd.Lanes
	best := e.newChoice()
	for _, c := range f.nearbyCandidates() {
		e.propose(&e.fits[group], c, &scales, &mins)
		trial.Run(x, weights, float32(low), float32(high))
		best.consider(trial, &scales, &mins)
	}
	e.adopt(group, &best)
}

// Round fixes one column's codes, and replaces x with what rounding left over.
func (e *Encoder) Round(column int, x *simd.Lanes) {
	f := e.Format
	grid, codes := &e.groups[column/f.Group], &e.codes[column]
	if f.ladder != nil {
		for lane, v := range x {
			var q float32
			q, codes[lane] = f.ladder.Nearest(v * grid.inverse[lane])
			x[lane] = v - float32(q*grid.step[lane])
		}
		if f.rungCodes != nil {
			for lane, rung := range codes {
				codes[lane] = f.rungCodes[rung]
			}
		}
		return
	}
	low, high := f.reach()
	for lane := range x {
		v := x[lane] + grid.min[lane]
		q := simd.Nearest(v*grid.inverse[lane], float32(low), float32(high))
		codes[lane] = uint8(int(q) + f.Zero)
		x[lane] = v - float32(q*grid.step[lane])
	}
}

// roundNearest takes all the steps for a block whose values stay as they are.
func (e *Encoder) roundNearest(x, weights []simd.Lanes) {
	f := e.Format
	e.Begin(x, weights)
	for g := range f.Groups() {
		e.ChooseScales(g, x[g*f.Group:][:f.Group], weights[g*f.Group:][:f.Group])
	}
	for column := range x {
		e.Round(column, &x[column])
	}
}

// Pack writes one row's block to the start of dst.
func (e *Encoder) Pack(lane int, dst []byte) {
	e.gatherBlock(lane, &e.packed)
	e.Format.Pack(&e.packed, dst)
}

func (e *Encoder) gatherBlock(lane int, b *Block) {
	b.D, b.DMin = simd.ToHalf(e.d[lane]), simd.ToHalf(e.dMin[lane])
	if e.Format.BF16Scale {
		b.D = uint16(math.Float32bits(e.d[lane]) >> 16)
	}
	for g := range e.Format.Groups() {
		b.Scales[g], b.Mins[g] = int8(e.scales[g][lane]), uint8(e.mins[g][lane])
	}
	for column := range e.Format.Size {
		b.Codes[column] = e.codes[column][lane]
	}
}
