package quantblock

import "github.com/zenlm/zq/internal/compute/simd"

// cellRounder is error feedback for the codebook formats. A cell's columns are
// rounded at once, so its loss is a quadratic form in their errors (block LDLQ,
// as in QuIP#). The search takes that form's diagonal. A second search then aims
// at where the other terms pull each column, and the full loss decides.
type cellRounder struct {
	diagonal [MaxSize]simd.Lanes
	copied   [32]simd.Lanes
	*codebookEncoder
	metric *Metric
	// pulls[j][i] is how far column i's target moves against an error in column j of its cell.
	pulls  [MaxSize][simd.Cell]float32
	placed Block
}

func (r *cellRounder) RoundBlock(x []simd.Lanes, m *Metric) {
	r.metric = m
	r.clip(x)
	for first := 0; first < r.Size; first += simd.Cell {
		r.expandMetric(first)
	}
	r.begin(x, r.diagonal[:])
	for g := range r.Groups() {
		first, best := g*r.Group, r.start(g)
		for i := range r.effort.fed {
			r.propose(&r.steps[g], i, r.effort.fed)
			r.try(first, x, false, best)
		}
		r.trial[stepAt], r.trial[scaleAt] = best[stepAt], best[scaleAt]
		r.try(first, x, true, best)
		for at := 0; at < r.Group; at += simd.Cell {
			r.settle(first+at, x[first+at:], cellOf(best, levelsAt+at), &best[stepAt], &r.trial[lossAt])
		}
	}
}

// expandMetric multiplies out the loss of the cell that starts at a place.
func (r *cellRounder) expandMetric(first int) {
	m := r.metric
	// errors[i][j] is the error at column j when column i alone misses by 1.
	var errors [simd.Cell][simd.Cell]float32
	for i := range errors {
		errors[i][i] = 1
		for j := i; j < simd.Cell; j++ {
			for k, factor := range m.Spread[(first+j)*r.Size+first:][j+1 : simd.Cell] {
				errors[i][j+1+k] -= errors[i][j] * factor
			}
		}
	}
	for i := range errors {
		var form [simd.Cell]float32
		for k := range form {
			for j := max(i, k); j < simd.Cell; j++ {
				form[k] += m.Weights[first+j] * errors[i][j] * errors[k][j]
			}
		}
		r.diagonal[first+i] = filled(form[i])
		for k, term := range form {
			r.pulls[first+k][i] = term / form[i]
		}
		r.pulls[first+i][i] = 0
	}
}

func (r *cellRounder) settle(first int, x []simd.Lanes, q *[simd.Cell]simd.Lanes, step, loss *simd.Lanes) {
	simd.Settle(x, q, step, r.metric.Weights[first:], r.metric.Spread[first*r.Size+first:], r.Size, loss)
}

// try rounds the group that starts at a place, at the trial's step and with the
// feedback on, and keeps the result where it beats best.
func (r *cellRounder) try(first int, x []simd.Lanes, refine bool, best []simd.Lanes) {
	for shift := range r.groupShifts() {
		values := r.copied[:copy(r.copied[:r.Group], x[first:])]
		r.trial[lossAt] = simd.Lanes{}
		for at := 0; at < r.Group; at += simd.Cell {
			q := cellOf(r.trial[:], levelsAt+at)
			r.nearest(first+at, cellOf(values, at), shift, q)
			if refine {
				r.refine(first+at, cellOf(values, at), shift, q)
			}
			r.settle(first+at, values[at:], q, &r.trial[stepAt], &r.trial[lossAt])
		}
		simd.KeepBetter(best, r.trial[:])
	}
}

func (r *cellRounder) nearest(first int, target *[simd.Cell]simd.Lanes, shift int, q *[simd.Cell]simd.Lanes) {
	var unused [3]simd.Lanes
	weights := cellOf(r.diagonal[:], first)
	r.chooseSigns(first, target, weights)
	r.roundCell(first, target, weights, shift, q, &unused)
}

// refine replaces q where the second search does better.
func (r *cellRounder) refine(first int, x *[simd.Cell]simd.Lanes, shift int, q *[simd.Cell]simd.Lanes) {
	step, target := &r.trial[stepAt], *x
	for j := range q {
		var excess simd.Lanes
		for lane, level := range &q[j] {
			excess[lane] = step[lane]*level - x[j][lane]
		}
		simd.Spread(target[:], &excess, r.pulls[first+j][:])
	}
	var both [2][1 + simd.Cell]simd.Lanes // a loss and its levels
	*cellOf(both[0][:], 1) = *q
	r.nearest(first, &target, shift, cellOf(both[1][:], 1))
	for i := range both {
		target = *x
		r.settle(first, target[:], cellOf(both[i][:], 1), step, &both[i][0])
	}
	simd.KeepBetter(both[0][:], both[1][:])
	*q = *cellOf(both[0][:], 1)
}

func (r *cellRounder) Pack(lane int, dst []byte) {
	r.gatherBlock(lane, &r.placed)
	r.packPlaced(&r.placed, r.metric, &r.packed, dst)
}
