package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Selection is Count rows of Width floats, each times Factor and its scale.
type Selection struct {
	From         Memory
	Count, Width int
	Factor       float32
	// Picks has the int32 number of each row in From, and Scales its scale. Either may be none.
	Picks, Scales Memory
}

// All returns the first rows as they are.
func All(from Memory, count, width int) Selection {
	return Selection{From: from, Count: count, Width: width, Factor: 1}
}

// Times returns a multiple of the selection.
func (s Selection) Times(factor float32) Selection {
	s.Factor *= factor
	return s
}

// Part returns the rows from first to end of a selection that has Picks and Scales.
func (s Selection) Part(first, end int) Selection {
	s.Picks, s.Scales, s.Count = s.Picks.Plus(first), s.Scales.Plus(first), end-first
	return s
}

type moveArguments struct {
	to, from, toPicks, fromPicks, scales cuda.Address
	toStride, toRunStride, fromStride    int64
	count, width, paddedWidth, add       int32
	factor, _                            float32
}

func (s Selection) toRows(to Memory) moveArguments {
	return moveArguments{
		to: to.at, from: s.From.at, fromPicks: s.Picks.at, scales: s.Scales.at, factor: s.Factor,
		toStride: int64(s.Width), toRunStride: side, fromStride: int64(s.Width),
		count: int32(s.Count), width: int32(s.Width), paddedWidth: int32(s.Width),
	}
}

func (q *Queue) move(rows int, a moveArguments) {
	launch(q, kernel{"calibration", "move_rows"}, grid(rows, 1, 1, rowThreads(int(a.width)), 0), a)
}

// Gather writes a selection's rows one after another.
func (q *Queue) Gather(to Memory, s Selection) { q.move(s.Count, s.toRows(to)) }

// Add adds a selection's rows to those that picks numbers, which must all differ, or for none to the first.
func (q *Queue) Add(to, picks Memory, s Selection) {
	a := s.toRows(to)
	a.toPicks, a.add = picks.at, 1
	q.move(s.Count, a)
}

// GatherPanels is Gather into panels, whose other entries become 0.
func (q *Queue) GatherPanels(to Panels, s Selection) {
	a := s.toRows(to.memory)
	a.toStride, a.toRunStride, a.paddedWidth = side, int64(to.stride), int32(to.columns)
	q.move(to.rows, a)
}

// Rows downloads a selection.
func (q *Queue) Rows(s Selection) []float32 {
	values := make([]float32, s.Count*s.Width)
	q.Gather(q.Grow(&q.hostOutputs, len(values)), s)
	Download(q, values, q.hostOutputs.Memory)
	return values
}

// Squares downloads the sum of squares of each of some rows.
func (q *Queue) Squares(rows Memory, count, width int) []float32 {
	sums := make([]float32, count)
	launch(q, kernel{"calibration", "row_squares"}, grid(count, 1, 1, rowThreads(width), reductionFloats), struct {
		sums, rows cuda.Address
		width, _   int32
	}{sums: q.Grow(&q.hostOutputs, count).at, rows: rows.at, width: int32(width)})
	Download(q, sums, q.hostOutputs.Memory)
	return sums
}

// Expose writes what a product would multiply, as rows of floats. The input has no Heads.
func (q *Queue) Expose(to Memory, in Input, columns int) {
	if in.Routing != nil {
		in.Tokens = in.Routing.Slots()
	}
	q.prepareInto(to, in, slots{int32(in.Tokens), int32(in.Tokens)}, in.Tokens, columns, plainRows)
}

// Pair is a token and one of its experts, with the router's weight, and its row among the Routing's slots.
type Pair struct {
	Expert, Slot int32
	Weight       float32
}

// PairFloats is the size of a Pair.
const PairFloats = 3

// SavePairs writes those of some tokens, [tokens][Router.Used].
func (q *Queue) SavePairs(to Memory, r *Routing, tokens int) {
	for field, from := range []Memory{r.chosen.Memory, r.slots.Memory, r.weights.Memory} {
		q.Copy(Rows{Memory: to.Plus(field), Stride: PairFloats}, Rows{Memory: from, Stride: 1}, tokens*r.used, 1)
	}
}
