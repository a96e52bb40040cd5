package engine

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
)

// routing is where a pass's tokens go. A pair is a token and one of its experts. Pairs are
// numbered by expert, so that each expert's tokens are multiplied together.
type routing struct {
	model.Experts
	bias []float32 // on the scores, for the choice alone

	scores  []float32 // [tokens][Count]
	chosen  []int32   // [tokens][Used], the best first
	weights []float32 // [tokens][Used]
	pairs   []int32   // [tokens][Used]

	starts      []int // each expert's first pair, and then the number of pairs
	tokens      []int32
	pairWeights []float32

	// [pairs][width]
	gathered, activations, outputs []float32
	sum                            []float32 // what the outputs are added to

	merits [][]float32 // for each thread
}

func resize[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }

// route chooses each token's experts.
func (m *Model) route(w *layer, hidden []float32) {
	r, tokens := &m.buffers.routing, len(hidden)/m.Spec.Width
	r.Experts, r.bias, r.merits = m.Spec.Experts, w.experts.bias, resize(r.merits, m.pool.Threads())
	m.multiplier.MultiplyNormalized(hidden, w.feedForwardNorm.normalizer(), w.experts.router.into(&r.scores, tokens))
	r.chosen, r.weights = resize(r.chosen, tokens*r.Used), resize(r.weights, tokens*r.Used)
	m.pool.Do(tokens, (*choosing)(r))
	r.sort(0, r.Count)
}

// follow makes another pass's choice. Only the experts from first to end get pairs.
func (r *routing) follow(guide *routing, first, end int) {
	r.Experts, r.chosen, r.weights = guide.Experts, append(r.chosen[:0], guide.chosen...), append(r.weights[:0], guide.weights...)
	r.sort(first, end)
}

func (r *routing) sort(first, end int) {
	r.starts = resize(r.starts, r.Count+2)
	clear(r.starts)
	for _, expert := range r.chosen {
		if int(expert) >= first && int(expert) < end {
			r.starts[expert+2]++
		}
	}
	for i := 2; i < len(r.starts); i++ {
		r.starts[i] += r.starts[i-1]
	}
	count := r.starts[r.Count+1]
	r.pairs, r.tokens, r.pairWeights = resize(r.pairs, len(r.chosen)), resize(r.tokens, count), resize(r.pairWeights, count)
	for i, expert := range r.chosen {
		if int(expert) >= first && int(expert) < end {
			pair := r.starts[expert+1]
			r.pairs[i], r.tokens[pair], r.pairWeights[pair] = int32(pair), int32(i/r.Used), r.weights[i]
			r.starts[expert+1]++
		}
	}
}

// gather returns each pair's row of x.
func (r *routing) gather(x []float32, width int) []float32 {
	r.gathered = matrix.Grow(r.gathered, len(r.tokens)*width)
	for pair, token := range r.tokens {
		copy(r.gathered[pair*width:][:width], x[int(token)*width:])
	}
	return r.gathered
}

// choosing is the round that turns a token's logits into scores, and picks the best.
type choosing routing

func (r *choosing) Task(worker, token int) {
	scores := r.scores[token*r.Count:][:r.Count]
	r.toScores(scores)
	r.merits[worker] = resize(r.merits[worker], r.Count+r.Groups)
	merits := r.merits[worker][:r.Count]
	for expert, score := range scores {
		if merits[expert] = score; r.bias != nil {
			merits[expert] += r.bias[expert]
		}
	}
	if r.Groups > 1 {
		r.keepGroups(merits, r.merits[worker][r.Count:])
	}
	weights, total := r.weights[token*r.Used:][:r.Used], float32(0)
	for i := range weights {
		expert := takeBest(merits)
		r.chosen[token*r.Used+i], weights[i], total = int32(expert), scores[expert], total+scores[expert]
	}
	for i := range weights {
		if r.Normalized {
			weights[i] /= total + 1e-20
		}
		weights[i] *= r.Scale
	}
}

func (r *choosing) toScores(logits []float32) {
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
		if groups[group] = first; r.Sigmoid {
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
