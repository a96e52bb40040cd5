// Package cpu runs a block's graph on the processor. A matrix may lie on a GPU, which then only multiplies.
package cpu

import (
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// Runner runs programs. It keeps its buffers between them, so that a token allocates nothing.
// Only one goroutine at a time may use it.
type Runner struct {
	Pool       *parallel.Pool
	Multiplier *matmul.Multiplier
	// Routing is what the last Route chose.
	Routing Routing

	attender  *matmul.Attender
	workers   []worker
	buffers   [][]float32
	scratch   scratch
	recurrent recurrent.Runner
	memory    recurrent.Memory // for a span that has none

	// These belong to the current pass.
	pass         Pass
	values       [][]float32 // by node ID
	tokens       int
	carriedWidth int
	trimmed      bool // the values have only the wanted tokens' rows
	runs         []run

	err error
}

type worker struct {
	row    []float32
	writer matmul.CacheWriter
	raw    []byte
	err    error
}

// scratch is the lists that steps build.
type scratch struct {
	products        []matmul.Product
	batches, deltas []matmul.Batch
	terms           []Term
	spans           []matmul.Span
	compressed      []matmul.Compressed
	pieces          []piece
	lowRank         []float32
	lookUp          lookUpRound
	rows            rowRound
	store           storeRound
	capping         capRound
	rotation        rotateRound
}

// run is consecutive tokens of a pass that have the same weights.
type run struct {
	weights *weights.Block
	tokens  int
}

// Pass is tokens of some sequences on their way through a block.
type Pass struct {
	Weights *weights.Block
	// Rows are those of the program's first given value. An embedding has IDs in their place.
	Rows []float32
	IDs  []int32
	// Images are the rows of the soft tokens among the IDs, for a program that was compiled for them.
	Images []Given
	// Carried has each token's floats for Keep and Recall, which need the Spans.
	Carried []float32
	// Separator is the token after which the second segment begins, or -1.
	Separator int32
	// Spans cover the tokens in order. A program that needs no positions can do without.
	Spans []Span
	// Observe sees the input of each site that the program was compiled to show.
	Observe func(site *graph.Site, x []float32)
}

// Given is the rows of consecutive tokens of a pass, from one on.
type Given struct {
	Token int
	Rows  []float32
}

// Span is consecutive tokens of one sequence.
type Span struct {
	matmul.Span
	// Memory is the sequence's recurrent state. A pass of one span can do without: the runner then keeps
	// the state, and the next pass may go on from it.
	Memory *recurrent.Memory
	// Unwanted leading tokens only leave their keys, values and state: nothing reads their outputs from the last block.
	Unwanted int
	// Long says that the sequence is past the short context of a LongRoPE.
	Long bool
	// Layout has the sequence's images.
	Layout softtoken.Layout
	// Weights, if not nil, are those of the sequence's own fine-tune. Unless they are the
	// pass's too, the program must be compiled for Deltas.
	Weights *weights.Block
}

// NewRunner returns one that runs on a pool.
func NewRunner(pool *parallel.Pool) *Runner {
	return &Runner{
		Pool: pool, Multiplier: matmul.NewMultiplier(pool), attender: matmul.NewAttender(pool),
		workers: make([]worker, pool.Threads()),
	}
}

// Fork returns a runner with values of its own, which may not run at the same time as r.
func (r *Runner) Fork() *Runner {
	return &Runner{Pool: r.Pool, Multiplier: r.Multiplier, attender: r.attender, workers: r.workers}
}

// Run returns the rows of the first wanted value, for the wanted tokens. They lie at the end of pass.Rows
// if the program is in place, and otherwise in the runner's buffers until it next runs.
func (r *Runner) Run(p *Program, pass Pass) []float32 {
	r.begin(p, pass)
	for i := range p.Steps {
		step := &p.Steps[i]
		for _, w := range step.Writes {
			r.bind(w)
		}
		step.Kernel.run(r)
	}
	r.pass = Pass{} // so that the weights can be freed
	clear(r.runs)
	if len(p.Wanted) == 0 {
		return nil
	}
	result := r.Value(p.Wanted[0])
	if !p.InPlace {
		return result
	}
	end := pass.Rows[len(pass.Rows)-len(result):]
	if len(result) > 0 && &end[0] != &result[0] {
		copy(end, result)
	}
	return end
}

// Err returns the first failure to read an embedding's table since it was last called.
func (r *Runner) Err() error {
	err := r.err
	r.err = nil
	return err
}

// Value returns the rows of a value that the last program was given, or wanted.
func (r *Runner) Value(n *graph.Node) []float32 { return r.values[n.ID] }

func (r *Runner) begin(p *Program, pass Pass) {
	r.pass, r.tokens, r.trimmed = pass, len(pass.IDs), false
	r.values = resize(r.values, len(p.Block.Nodes))
	for len(r.buffers) < p.Buffers {
		r.buffers = append(r.buffers, nil)
	}
	if len(p.Given) > 0 {
		r.values[p.Given[0].ID] = pass.Rows
		r.tokens = len(pass.Rows) / p.Given[0].Width
	}
	r.carriedWidth = len(pass.Carried) / max(r.tokens, 1)
	r.findRuns()
}

// findRuns covers the tokens that the values have now.
func (r *Runner) findRuns() {
	r.runs = r.runs[:0]
	if len(r.pass.Spans) == 0 {
		r.runs = append(r.runs, run{r.pass.Weights, r.tokens})
	}
	for _, s := range r.pass.Spans {
		next := run{r.weightsOf(s), r.wanted(s).Tokens}
		last := len(r.runs) - 1
		if last >= 0 && r.runs[last].weights == next.weights {
			r.runs[last].tokens += next.tokens
		} else if next.tokens > 0 {
			r.runs = append(r.runs, next)
		}
	}
}

func (r *Runner) weightsOf(s Span) *weights.Block {
	if s.Weights != nil {
		return s.Weights
	}
	return r.pass.Weights
}

// wanted returns the part of a span that the values have now.
func (r *Runner) wanted(s Span) matmul.Span {
	if r.trimmed {
		s.Position += s.Unwanted
		s.Tokens -= s.Unwanted
	}
	return s.Span
}

func (r *Runner) rows(n *graph.Node) int {
	if n.Routed {
		return len(r.Routing.Tokens)
	}
	return r.tokens
}

// bind gives a value its place, and its first contents if it has any.
func (r *Runner) bind(w lower.Write) {
	if w.Buffer == lower.TakenOver {
		r.values[w.Node.ID] = r.Value(w.From)
		return
	}
	r.buffers[w.Buffer] = matmul.Grow(r.buffers[w.Buffer], r.rows(w.Node)*w.Node.Width)
	r.values[w.Node.ID] = r.buffers[w.Buffer]
	if w.From != nil {
		parallel.Copy(r.Pool, r.Value(w.Node), r.Value(w.From))
	}
}

// Scratch returns a buffer that belongs to one of the pool's threads.
func (r *Runner) Scratch(thread, length int) []float32 {
	w := &r.workers[thread]
	w.row = matmul.Grow(w.row, length)
	return w.row
}

func resize[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }
