package cpu

import (
	"cmp"
	"fmt"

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
	table, op, segment := r.pass.Weights.Of(k.node).Table, k.node.Op.(graph.Embed), 0
	if op.By == graph.ByToken && op.Experts == 0 && len(r.pass.IDs) > RowsPerTask {
		k.runOnAllThreads(r)
		return
	}
	for i, id := range r.pass.IDs {
		row := max(int(id), 0) // a soft token has the padding's row in any further table
		switch op.By {
		case graph.ByPosition:
			row = r.pass.Spans[0].Position + i
		case graph.BySegment:
			row = segment
		}
		if r.err == nil && op.Experts > 0 {
			r.err = r.lookUpExperts(table, row, op.Experts, r.rowOf(k.node, i))
		} else if r.err == nil {
			r.err = table.Floats(row, 1, r.rowOf(k.node, i), &r.scratch.raw)
		}
		if id == r.pass.Separator {
			segment = 1
		}
	}
}

// runOnAllThreads is for a prompt, whose rows take a GPU less time to run than one thread to decode.
func (k lookUp) runOnAllThreads(r *Runner) {
	table, ids := r.pass.Weights.Of(k.node).Table, r.pass.IDs
	r.Pool.Ranges(len(ids), RowsPerTask, func(thread, first, end int) {
		w := &r.workers[thread]
		for i := first; i < end && w.err == nil; i++ {
			w.err = table.Floats(max(int(ids[i]), 0), 1, r.rowOf(k.node, i), &w.raw)
		}
	})
	for i := range r.workers {
		r.err, r.workers[i].err = cmp.Or(r.err, r.workers[i].err), nil
	}
}
