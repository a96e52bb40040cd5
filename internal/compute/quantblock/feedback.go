package quantblock

import "github.com/zenlm/zq/internal/compute/simd"

// Metric is the loss over one block's columns, factored for error feedback. Its
// slices go by rounding order. When the column in place j is rounded with the
// error e, the loss grows by Weights[j] × e², provided that each later place i
// has e × Spread[j×Size+i] taken off.
type Metric struct {
	// Columns is the column in each place. A group's columns stay together, and so
	// do a cell's, in their own order: see Format.Runs.
	Columns []int
	Weights []float32 // positive, the largest 1
	Spread  []float32
}

// Rounder rounds one block in each of simd.Width rows with error feedback.
type Rounder interface {
	// RoundBlock takes x[place][row], and may overwrite it.
	RoundBlock(x []simd.Lanes, m *Metric)
	// Pack writes one row's block to the start of dst.
	Pack(lane int, dst []byte)
}

// NewRounder returns a Rounder for one thread. The format must be one of Formats, or a delta's.
func (f *Format) NewRounder() Rounder {
	if f.isDelta() {
		return &deltaRounder{Format: f}
	}
	if f.book != nil {
		return &cellRounder{codebookEncoder: f.newCodebookEncoder()}
	}
	return &feedbackEncoder{Encoder: Encoder{Format: f}}
}

// Runs returns the lengths of the nested runs of columns that a rounding order
// must keep together, from the block down to the cell, inside which nothing moves.
func (f *Format) Runs() []int {
	if f.book != nil {
		return []int{f.Size, f.Group, simd.Cell}
	}
	return []int{f.Size, f.Group, 1}
}

// clip brings values within what a block can reach.
func (f *Format) clip(x []simd.Lanes) {
	limit := f.limit()
	for place := range x {
		for lane, v := range &x[place] {
			if v*v > limit*limit {
				x[place][lane] = min(max(v, -limit), limit)
			}
		}
	}
}

// packPlaced packs a block that is in rounding order, by way of b.
func (f *Format) packPlaced(placed *Block, m *Metric, b *Block, dst []byte) {
	b.D, b.DMin = placed.D, placed.DMin
	for place, column := range m.Columns {
		b.Codes[column] = placed.Codes[place]
	}
	for g := range f.Groups() {
		to := m.Columns[g*f.Group] / f.Group
		b.Scales[to], b.Mins[to] = placed.Scales[g], placed.Mins[g]
	}
	f.Pack(b, dst)
}

// feedbackEncoder runs an Encoder on the columns in rounding order. It judges
// each group's candidate scales with the feedback on, since feedback moves the
// values that the scale has to fit.
type feedbackEncoder struct {
	Encoder
	metric  *Metric
	weights [MaxSize]simd.Lanes
	copied  [32]simd.Lanes
}

func (e *feedbackEncoder) RoundBlock(x []simd.Lanes, m *Metric) {
	f := e.Format
	e.metric = m
	f.clip(x)
	for place, w := range m.Weights {
		e.weights[place] = filled(w)
	}
	e.Begin(x, e.weights[:f.Size])
	for g := range f.Groups() {
		first := g * f.Group
		if g > 0 {
			e.fitter.fitGroup(f, x[first:][:f.Group], e.weights[first:][:f.Group])
			e.fits[g] = e.fitter.best
		}
		e.choose(g, x[first:][:f.Group])
		for place := first; place < first+f.Group; place++ {
			e.Round(place, &x[place])
			simd.Spread(x[place+1:], &x[place], m.Spread[place*f.Size+place+1:])
		}
	}
}

func (e *feedbackEncoder) choose(group int, x []simd.Lanes) {
	f, m, trial := e.Format, e.metric, &e.fitter.trial
	first := group * f.Group
	low, high := f.reach()
	trial.Ladder = f.ladder
	var scales, mins simd.Lanes
	best := e.newChoice()
	for _, c := range f.wideCandidates() {
		e.propose(&e.fits[group], c, &scales, &mins)
		copied := e.copied[:copy(e.copied[:], x)]
		trial.Feed(copied, m.Weights[first:], m.Spread[first*f.Size+first:], f.Size, float32(low), float32(high))
		best.consider(trial, &scales, &mins)
	}
	e.adopt(group, &best)
}

func (e *feedbackEncoder) Pack(lane int, dst []byte) {
	var placed Block
	e.gatherBlock(lane, &placed)
	e.Format.packPlaced(&placed, e.metric, &e.packed, dst)
}
