package cpu

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// Routing is where a pass's tokens go. A pair is a token and one of its experts. Pairs are
// numbered by expert, so that each expert's tokens are multiplied together.
type Routing struct {
	graph.Router
	// These are [tokens][Used], with a token's best expert first.
	Chosen  []int32
	Weights []float32
	Pairs   []int32
	// Starts has each expert's first pair, and then the number of pairs.
	Starts []int
	// These have a value for each pair.
	Tokens      []int32
	PairWeights []float32

	scores, bias, scales []float32
	fixed                []float32   // the choices that a table has made, or nil
	merits               [][]float32 // for each thread
}

// route turns a router's logits into scores, and chooses by them.
type route struct{ node *graph.Node }

func (route) String() string { return "route" }

func (k route) run(r *Runner) {
	routing := &r.Routing
	routing.Router = k.node.Op.(graph.Route).Router
	routing.scores, routing.bias = r.Value(k.node), r.pass.Weights.Of(k.node).Bias
	routing.scales = r.pass.Weights.Of(k.node).Scales
	routing.fixed = nil
	if len(k.node.Inputs) > 1 {
		routing.fixed = r.Value(k.node.Inputs[1])
	}
	routing.merits = resize(routing.merits, r.Pool.Threads())
	routing.Chosen = resize(routing.Chosen, r.tokens*routing.Used)
	routing.Weights = resize(routing.Weights, r.tokens*routing.Used)
	r.Pool.Do(r.tokens, (*choosing)(routing))
	routing.sort(0, routing.Count)
}

// lookUpExperts sets x to the numbers in a token's row of a table, which must be below count.
func lookUpExperts(table *source.Tensor, token, count int, x []float32, scratch *[]byte) error {
	if table.Type != gguf.I32 {
		return fmt.Errorf("tensor %s is %s, but must list experts in I32: convert the model again",
			table.Name, table.Type)
	}
	data, err := table.Read(token, 1, scratch)
	for i := 0; err == nil && i < len(x); i++ {
		expert := binary.LittleEndian.Uint32(data[4*i:])
		if expert >= uint32(count) {
			return fmt.Errorf("tensor %s sends token %d to expert %d of %d: the model is damaged, "+
				"so download or convert it again", table.Name, token, int32(expert), count)
		}
		x[i] = float32(expert)
	}
	return err
}

// Follow makes the choice of another routing, or narrows its own. Only the experts from first to end get pairs.
func (r *Routing) Follow(guide *Routing, first, end int) {
	r.Router = guide.Router
	r.Chosen = append(r.Chosen[:0], guide.Chosen...)
	r.Weights = append(r.Weights[:0], guide.Weights...)
	r.sort(first, end)
}

// sort is a counting sort of the choices by expert.
func (r *Routing) sort(first, end int) {
	r.Starts = resize(r.Starts, r.Count+2)
	clear(r.Starts)
	for _, expert := range r.Chosen {
		if int(expert) >= first && int(expert) < end {
			r.Starts[expert+2]++
		}
	}
	for i := 2; i < len(r.Starts); i++ {
		r.Starts[i] += r.Starts[i-1]
	}
	count := r.Starts[r.Count+1]
	r.Pairs = resize(r.Pairs, len(r.Chosen))
	r.Tokens = resize(r.Tokens, count)
	r.PairWeights = resize(r.PairWeights, count)
	for i, expert := range r.Chosen {
		if int(expert) >= first && int(expert) < end {
			pair := r.Starts[expert+1]
			r.Pairs[i], r.Tokens[pair], r.PairWeights[pair] = int32(pair), int32(i/r.Used), r.Weights[i]
			r.Starts[expert+1]++
		}
	}
}

// Batch narrows a batch to one expert's pairs. Its Out has a row for each pair. So has its X,
// unless byToken says that it has one for each token.
func (r *Routing) Batch(b matmul.Batch, expert int, byToken bool) matmul.Batch {
	first, end := r.Starts[expert], r.Starts[expert+1]
	b.Tokens, b.XStride, b.Out = end-first, b.Matrix.Columns, b.Out[first*b.Matrix.Rows:]
	if byToken {
		b.Picks = r.Tokens[first:end]
	} else {
		b.X = b.X[first*b.XStride:]
	}
	return b
}

// Dispatch gives each pair its token's row.
func (r *Routing) Dispatch(pairs, tokens []float32, width int) {
	for pair, token := range r.Tokens {
		copy(pairs[pair*width:][:width], tokens[int(token)*width:])
	}
}

type dispatch struct{ node *graph.Node }

func (k dispatch) String() string { return lower.Describe("dispatch", k.node.Inputs[0]) }

func (k dispatch) run(r *Runner) {
	r.Routing.Dispatch(r.Value(k.node), r.Value(k.node.Inputs[0]), k.node.Width)
}

// combine adds up each token's experts as one term of a sum.
type combine struct {
	term lower.Term
	add  bool
}

func (k combine) String() string {
	if k.add {
		return lower.Describe("combine and add", k.term.Node.Inputs[0])
	}
	return lower.Describe("combine", k.term.Node.Inputs[0])
}

func (k combine) row(r *Runner, x []float32, at place) {
	if !k.add {
		clear(x)
	}
	routing := &r.Routing
	for i := at.index * routing.Used; i < (at.index+1)*routing.Used; i++ {
		output := r.rowOf(k.term.Node.Inputs[0], int(routing.Pairs[i]))
		r.addScaled(at.thread, x, output, routing.Weights[i]*k.term.Scale)
	}
}

// choosing is the round that turns a token's logits into scores, and picks the best.
type choosing Routing

func (r *choosing) Task(thread, token int) {
	scores := r.scores[token*r.Count:][:r.Count]
	r.toScores(scores)
	r.merits[thread] = resize(r.merits[thread], r.Count+r.Groups)
	merits := r.merits[thread][:r.Count]
	copy(merits, scores)
	for expert, bias := range r.bias {
		merits[expert] += bias
	}
	if r.Groups > 1 {
		r.keepGroups(merits, r.merits[thread][r.Count:])
	}
	weights, total := r.Weights[token*r.Used:][:r.Used], float32(0)
	for i := range weights {
		expert := takeBest(merits)
		if r.fixed != nil {
			expert = int(r.fixed[token*r.Used+i])
		}
		r.Chosen[token*r.Used+i] = int32(expert)
		weights[i] = scores[expert]
		total += scores[expert]
	}
	for i := range weights {
		if r.Normalized {
			weights[i] /= total + 1e-20
		}
		weights[i] *= r.Scale
		if r.scales != nil {
			weights[i] *= r.scales[r.Chosen[token*r.Used+i]]
		}
	}
}

func (r *choosing) toScores(logits []float32) {
	if r.SqrtSoftplus {
		for i, v := range logits {
			softplus := max(float64(v), 0) + math.Log1p(math.Exp(-math.Abs(float64(v))))
			logits[i] = float32(math.Sqrt(softplus))
		}
		return
	}
	if r.Sigmoid {
		for i, v := range logits {
			logits[i] = float32(1 / (1 + math.Exp(float64(-v))))
		}
		return
	}
	largest, total := slices.Max(logits), float32(0)
	for i, v := range logits {
		logits[i] = float32(math.Exp(float64(v - largest)))
		total += logits[i]
	}
	for i := range logits {
		logits[i] /= total
	}
}

var taken = float32(math.Inf(-1))

// takeBest returns the first place of the largest merit, which it strikes out.
func takeBest(merits []float32) (best int) {
	for i, merit := range merits {
		if merit > merits[best] {
			best = i
		}
	}
	merits[best] = taken
	return best
}

// keepGroups strikes out the experts of all but the best groups. A group counts by its
// best expert, and under a sigmoid by its best two.
func (r *choosing) keepGroups(merits, groups []float32) {
	size := r.Count / r.Groups
	for group := range groups {
		first, second := taken, taken
		for _, merit := range merits[group*size:][:size] {
			first, second = max(first, merit), max(second, min(first, merit))
		}
		groups[group] = first
		if r.Sigmoid {
			groups[group] += second
		}
	}
	for range r.GroupsUsed {
		takeBest(groups)
	}
	for expert := range merits {
		if groups[expert/size] != taken {
			merits[expert] = taken
		}
	}
}
