package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// RowsPerTask is how many rows are worth a thread's while.
const RowsPerTask = 16

// byRow is a step that makes each row of a value on its own.
type byRow struct {
	node *graph.Node
	rowKernel
}

type rowKernel interface {
	fmt.Stringer
	// row changes x, which is the value's row at.index.
	row(r *Runner, x []float32, at place)
}

type place struct {
	thread, index int
	weights       *weights.Block
}

// rowRound is a byRow for the rows of one run.
type rowRound struct {
	*byRow
	runner     *Runner
	weights    *weights.Block
	first, end int
}

func (k *byRow) run(r *Runner) {
	round := &r.scratch.rows
	*round = rowRound{byRow: k, runner: r}
	for _, run := range r.runs {
		count := run.tokens
		if k.node.Routed { // there is one run
			count = r.rows(k.node)
		}
		round.weights, round.first, round.end = run.weights, round.end, round.end+count
		r.Pool.Do((count+RowsPerTask-1)/RowsPerTask, round)
	}
	round.weights = nil
}

func (t *rowRound) Task(thread, task int) {
	first := t.first + task*RowsPerTask
	for index := first; index < min(t.end, first+RowsPerTask); index++ {
		t.row(t.runner, t.runner.rowOf(t.node, index), place{thread, index, t.weights})
	}
}

func (r *Runner) rowOf(n *graph.Node, index int) []float32 {
	return r.Value(n)[index*n.Width:][:n.Width]
}

type normalize struct{ node *graph.Node }

func (k normalize) String() string { return lower.Describe("normalize", k.node) }

func (k normalize) row(_ *Runner, x []float32, at place) {
	op, norm := k.node.Op.(graph.Norm), at.weights.Of(k.node).Norm
	for first := 0; first < len(x); first += len(x) / op.Heads {
		head := x[first:][:op.Width]
		norm.Normalize(head, head)
	}
}

var activations = [...]func([]float32){
	graph.SiLU: simd.SiLU, graph.GELU: simd.GELU, graph.ExactGELU: simd.ExactGELU, graph.SquaredReLU: simd.SquaredReLU,
	graph.ClampedSiLU: simd.ClampedSiLU, graph.ClampedPlusOne: simd.ClampedPlusOne,
}

// Activate applies the nonlinearity of a node to x.
func Activate(n *graph.Node, x []float32) { activations[n.Op.(graph.Activation)](x) }

type activate struct{ lower.Gated }

func (k activate) String() string { return lower.Describe("activate", k.Gate, k.Up) }

func (k activate) row(r *Runner, x []float32, at place) {
	Activate(k.Activation, x)
	if k.Up != nil {
		simd.Multiply(x, r.rowOf(k.Up, at.index))
	}
}

type mul struct{ node *graph.Node }

func (k mul) String() string { return lower.Describe("mul", k.node.Inputs...) }

func (k mul) row(r *Runner, x []float32, at place) {
	simd.Multiply(x, r.rowOf(k.node.Inputs[1], at.index))
}

type scale struct{ factor float32 }

func (k scale) String() string { return "scale" }

func (k scale) row(_ *Runner, x []float32, _ place) { simd.Affine(x, x, 0, k.factor) }

type clamp struct{ node *graph.Node }

func (k clamp) String() string { return lower.Describe("clamp", k.node.Inputs...) }

func (k clamp) row(_ *Runner, x []float32, _ place) {
	op := k.node.Op.(graph.Clamp)
	for i, v := range x {
		if v > op.High {
			x[i] = op.High
		} else if v < op.Low {
			x[i] = op.Low
		}
	}
}

type gain struct{ node *graph.Node }

func (gain) String() string { return "gain" }

func (k gain) row(_ *Runner, x []float32, at place) {
	simd.Affine(x, x, 0, at.weights.Of(k.node).Scales[0])
}

type add struct{ term lower.Term }

func (k add) String() string { return lower.Describe("add", k.term.Node) }

func (k add) row(r *Runner, x []float32, at place) {
	r.addScaled(at.thread, x, r.rowOf(k.term.Node, at.index), k.term.Scale)
}

// addScaled rounds the product before it adds, as a fused matrix product does.
func (r *Runner) addScaled(thread int, sum, x []float32, scale float32) {
	if scale != 1 {
		scaled := r.Scratch(thread, len(x))
		simd.Affine(scaled, x, 0, scale)
		x = scaled
	}
	simd.Add(sum, x)
}

type slice struct{ node *graph.Node }

func (k slice) String() string { return lower.Describe("slice", k.node.Inputs...) }

func (k slice) row(r *Runner, x []float32, at place) {
	op := k.node.Op.(graph.Slice)
	for head := range op.Heads {
		for i, input := range k.node.Inputs {
			from := r.rowOf(input, at.index)[head*input.Width/op.Heads:]
			x = x[copy(x, from[op.Ranges[i].First:][:op.Ranges[i].Width]):]
		}
	}
}

// shift and ablate are inserted into the graph of a steered model. A fine-tune beside it lacks them.
type (
	shift  struct{ node *graph.Node }
	ablate struct{ node *graph.Node }
)

func (shift) String() string  { return "shift" }
func (ablate) String() string { return "ablate" }

func (k shift) row(_ *Runner, x []float32, at place) {
	if at.weights.Has(k.node) {
		simd.Add(x, k.node.Op.(graph.Shift).Vector)
	}
}

func (k ablate) row(r *Runner, x []float32, at place) {
	if at.weights.Has(k.node) {
		r.Ablate(at.thread, x, k.node.Op.(graph.Ablate))
	}
}

// Ablate applies the operation to one row, on one of the pool's threads.
func (r *Runner) Ablate(thread int, x []float32, op graph.Ablate) {
	r.addScaled(thread, x, op.Direction, -op.Scale*simd.Dot(op.Direction, x))
}

type observe struct{ site *graph.Site }

func (k observe) String() string { return lower.Describe("observe", k.site.Linears...) }

func (k observe) run(r *Runner) {
	if r.tokens > 0 {
		r.pass.Observe(k.site, r.Value(k.site.Input))
	}
}

// lookUp is an Embed, for one span.
type lookUp struct{ node *graph.Node }

func (k lookUp) String() string { return lower.Describe("look up", k.node) }

func (k lookUp) run(r *Runner) {
	r.scratch.lookUp = lookUpRound{k.node, r, slices.Index(r.pass.IDs, r.pass.Separator)}
	r.Pool.Do((len(r.pass.IDs)+RowsPerTask-1)/RowsPerTask, &r.scratch.lookUp)
	for i := range r.workers {
		r.err, r.workers[i].err = cmp.Or(r.err, r.workers[i].err), nil
	}
}

// lookUpRound uses all threads, since a GPU takes less time to run a prompt than one thread to decode its rows.
type lookUpRound struct {
	node      *graph.Node
	runner    *Runner
	separator int // its place in the pass, or -1
}

func (t *lookUpRound) Task(thread, task int) {
	r, op := t.runner, t.node.Op.(graph.Embed)
	w, table := &r.workers[thread], r.pass.Weights.Of(t.node).Table
	for i := task * RowsPerTask; i < min(len(r.pass.IDs), (task+1)*RowsPerTask) && w.err == nil; i++ {
		if op.Experts > 0 {
			w.err = lookUpExperts(table, t.rowFor(op, i), op.Experts, r.rowOf(t.node, i), &w.raw)
		} else {
			w.err = table.Floats(t.rowFor(op, i), 1, r.rowOf(t.node, i), &w.raw)
		}
	}
}

// rowFor returns the table's row for the token at an index.
func (t *lookUpRound) rowFor(op graph.Embed, index int) int {
	switch pass := &t.runner.pass; {
	case op.By == graph.ByPosition:
		return pass.Spans[0].Position + index
	case op.By != graph.BySegment:
		return max(int(pass.IDs[index]), 0) // a soft token has the padding's row in any further table
	case t.separator >= 0 && index > t.separator:
		return 1
	}
	return 0
}
