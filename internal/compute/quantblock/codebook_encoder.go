package quantblock

import (
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
)

// attempt is one group of a codebook format, rounded at one step in each lane. It
// is a list of Lanes, the loss first, so that simd.KeepBetter can merge two.
type attempt [levelsAt + 32]simd.Lanes

const (
	lossAt = iota // these three as in simd.Trial
	sumRQAt
	sumQQAt
	stepAt
	scaleAt
	levelsAt // each column's level
)

func (a *attempt) sums() *[3]simd.Lanes { return (*[3]simd.Lanes)(a[:]) }

func cellOf(x []simd.Lanes, first int) *[simd.Cell]simd.Lanes {
	return (*[simd.Cell]simd.Lanes)(x[first:])
}

// effort is how widely a format's steps are searched.
type effort struct {
	// Multiples of the step that gives the entries a group's root mean square. The
	// loss has several dips, the more so the more levels there are.
	starts []float32
	// How many scales are tried for each group, without feedback and with it.
	plain, fed int
}

var (
	iq1Effort = effort{starts: []float32{0.8, 1, 1.25, 1.55}, plain: 3, fed: 4}
	iq2Effort = effort{starts: []float32{0.8, 1, 1.25, 1.55}, plain: 3, fed: 7}
	iq3Effort = effort{starts: []float32{0.9, 1.1, 1.3, 1.6}, plain: 7, fed: 7}
)

// The largest step is tried at the largest scale plus each of these.
var oddSlack = []float32{0, -2, 2, -1, 1, -4, -6}

// codebookEncoder rounds one block in each of simd.Width rows, a row to a lane,
// to a format with a codebook. Values and weights are x[column][row].
type codebookEncoder struct {
	// The vectors come first, where each lies in one cache line.
	d      simd.Lanes // the step of a group whose scale is 1
	groups [MaxGroups]attempt

	signs          [MaxSize]simd.Lanes   // all 1 in a format with shifts
	steps, weights [MaxGroups]simd.Lanes // each group's fitted step, and how much it matters
	trial          attempt
	search         simd.Search

	*Format
	levels     [2][8]float32 // plain and flipped
	codeOf     [256]uint8    // by level
	meanSquare float32       // of the entries' levels
	packed     Block
}

func (f *Format) newCodebookEncoder() *codebookEncoder {
	e := &codebookEncoder{Format: f, meanSquare: f.book.meanSquare(f.Levels)}
	for code, level := range f.Levels {
		e.levels[code/f.book.base][code%f.book.base] = float32(level)
		e.codeOf[uint8(level)] = uint8(code)
	}
	for column := range e.signs {
		e.signs[column] = filled(1)
	}
	return e
}

func filled(v float32) (all simd.Lanes) {
	for lane := range all {
		all[lane] = v
	}
	return all
}

// roundNearest rounds a block without feedback.
func (e *codebookEncoder) roundNearest(x, weights []simd.Lanes) {
	e.begin(x, weights)
	for g := range e.Groups() {
		best := e.start(g)
		for i := range e.effort.plain {
			e.propose(&e.steps[g], i, e.effort.plain)
			for shift := range e.groupShifts() {
				e.roundGroup(g, x, weights, shift)
				simd.KeepBetter(best, e.trial[:])
			}
		}
	}
	e.refit()
}

// start returns a group's attempt, with a loss that any other beats.
func (e *codebookEncoder) start(group int) []simd.Lanes {
	best := &e.groups[group]
	best[lossAt] = filled(unbeaten)
	return best[:levelsAt+e.Group]
}

// groupShifts returns how many sets of levels a whole group has to choose from.
func (e *codebookEncoder) groupShifts() int {
	if e.flips == groupShift {
		return 2
	}
	return 1
}

// chooseSigns sets the signs of the cell that starts at a column.
func (e *codebookEncoder) chooseSigns(first int, x, weights *[simd.Cell]simd.Lanes) {
	if e.flips == anySigns || e.flips == evenSigns {
		simd.Signs(cellOf(e.signs[:], first), x, weights, e.flips == evenSigns)
	}
}

// roundCell finds the nearest entries at the trial's step, and adds to sums.
func (e *codebookEncoder) roundCell(
	first int, x, weights *[simd.Cell]simd.Lanes, shift int, q *[simd.Cell]simd.Lanes, sums *[3]simd.Lanes,
) {
	target := simd.Target{
		X: x, Weights: weights, Signs: cellOf(e.signs[:], first),
		Step: &e.trial[stepAt], Levels: &e.levels[shift],
	}
	if e.flips != cellShift {
		e.search.Nearest(e.book.search, &target, q, sums)
		return
	}
	var both [2][3 + simd.Cell]simd.Lanes
	for shift := range both {
		target.Levels = &e.levels[shift]
		e.search.Nearest(e.book.search, &target, cellOf(both[shift][:], 3), (*[3]simd.Lanes)(both[shift][:]))
	}
	simd.KeepBetter(both[0][:], both[1][:])
	*q = *cellOf(both[0][:], 3)
	for i := range sums {
		simd.Add(sums[i][:], both[0][i][:])
	}
}

// roundGroup completes the trial, whose step is set.
func (e *codebookEncoder) roundGroup(group int, x, weights []simd.Lanes, shift int) {
	*e.trial.sums() = [3]simd.Lanes{}
	for at := 0; at < e.Group; at += simd.Cell {
		first := group*e.Group + at
		levels := cellOf(e.trial[:], levelsAt+at)
		e.roundCell(first, cellOf(x, first), cellOf(weights, first), shift, levels, e.trial.sums())
	}
}

// begin fits each group's step, and fixes d to suit them.
func (e *codebookEncoder) begin(x, weights []simd.Lanes) {
	for g := range e.Groups() {
		e.fitStep(g, x, weights)
	}
	e.fitD()
}

// fitStep rounds a group at some multiples of the step that its size suggests,
// refits the step to each result by least squares, and keeps the best.
func (e *codebookEncoder) fitStep(group int, x, weights []simd.Lanes) {
	var squares, sumW simd.Lanes
	for column := group * e.Group; column < (group+1)*e.Group; column++ {
		if column%simd.Cell == 0 {
			e.chooseSigns(column, cellOf(x, column), cellOf(weights, column))
		}
		for lane, w := range &weights[column] {
			squares[lane] += float32(float32(w*x[column][lane]) * x[column][lane])
			sumW[lane] += w
		}
	}
	best := [3]simd.Lanes{filled(unbeaten)} // loss, step, curvature
	for i, start := range e.effort.starts {
		for lane := range simd.Width {
			e.trial[stepAt][lane] = float32(start * float32(math.Sqrt(float64(squares[lane]/sumW[lane]/e.meanSquare))))
		}
		e.roundGroup(group, x, weights, i%e.groupShifts()) // the shift barely moves the step
		fitted := [3]simd.Lanes{2: e.trial[sumQQAt]}
		for lane, sumRQ := range &e.trial[sumRQAt] {
			change := ratio(sumRQ, e.trial[sumQQAt][lane])
			fitted[0][lane] = e.trial[lossAt][lane] - float32(change*sumRQ)
			fitted[1][lane] = max(e.trial[stepAt][lane]+change, 0)
		}
		simd.KeepBetter(best[:], fitted[:])
	}
	e.steps[group], e.weights[group] = best[1], best[2]
}

func ratio(a, b float32) float32 {
	if b > 0 {
		return a / b
	}
	return 0
}

// fitD rounds the groups' steps to odd multiples of d, as Encoder.Begin does to integers.
func (e *codebookEncoder) fitD() {
	steps, weights := e.steps[:e.Groups()], e.weights[:e.Groups()]
	var largest, sumW simd.Lanes
	for g := range steps {
		for lane, step := range &steps[g] {
			largest[lane] = max(largest[lane], step)
			sumW[lane] += weights[g][lane]
		}
	}
	best := [2]simd.Lanes{filled(unbeaten)} // loss, d
	var t simd.Trial
	for _, slack := range oddSlack {
		for lane, step := range &largest {
			d := step / (float32(e.ScaleHigh) + slack)
			t.Step[lane], t.Min[lane] = d+d, -d
		}
		t.Run(steps, weights, 0, float32(e.ScaleHigh/2))
		var fitted [2]simd.Lanes
		for lane := range simd.Width { // a scale is 2q + 1
			sumRS := t.RQ[lane] + t.RQ[lane] + t.R[lane]
			change := ratio(sumRS, float32(4*(t.QQ[lane]+t.Q[lane]))+sumW[lane])
			fitted[0][lane], fitted[1][lane] = t.Loss[lane]-float32(change*sumRS), change-t.Min[lane]
		}
		simd.KeepBetter(best[:], fitted[:])
	}
	e.setD(best[1])
}

// setD takes the nearest d that the format can store.
func (e *codebookEncoder) setD(d simd.Lanes) {
	unit := e.Unit()
	for lane := range d {
		d[lane] /= unit
	}
	for lane, v := range toHalfPrecision(d) {
		e.d[lane] = v * unit
	}
}

// propose gives the trial the i-th of the count scales that are nearest to steps.
func (e *codebookEncoder) propose(steps *simd.Lanes, i, count int) {
	last := float32(e.ScaleHigh/2 + 1 - count)
	for lane, d := range &e.d {
		stored := simd.Nearest((ratio(steps[lane], d)-float32(count))/2, 0, last) + float32(i)
		scale := stored + stored + 1
		e.trial[scaleAt][lane], e.trial[stepAt][lane] = scale, float32(scale*d)
	}
}

// refit moves d to where it suits the chosen scales and entries best. That leaves
// the values a little small on average; scaling them back up, as ggml does, raises KLD.
func (e *codebookEncoder) refit() {
	d := e.d
	for lane := range d {
		var slope, curvature float32
		for g := range e.Groups() {
			a := &e.groups[g]
			scale := a[scaleAt][lane]
			slope += float32(scale * a[sumRQAt][lane])
			curvature += float32(float32(scale*scale) * a[sumQQAt][lane])
		}
		d[lane] += ratio(slope, curvature)
	}
	e.setD(d)
}

// Pack writes one row's block to the start of dst.
func (e *codebookEncoder) Pack(lane int, dst []byte) {
	e.gatherBlock(lane, &e.packed)
	e.Format.Pack(&e.packed, dst)
}

func (e *codebookEncoder) gatherBlock(lane int, b *Block) {
	b.D = simd.ToHalf(e.d[lane] / e.Unit())
	for g := range e.Groups() {
		a, codes := &e.groups[g], b.Codes[g*e.Group:][:e.Group]
		b.Scales[g] = int8(a[scaleAt][lane])
		for i := range codes {
			codes[i] = e.codeOf[uint8(int8(a[levelsAt+i][lane]))]
		}
	}
}
