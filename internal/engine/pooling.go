package engine

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// ranker makes a score of one state. Its matrices are small, and are used once a text.
type ranker struct {
	pooler, poolerBias []float32 // [Width][Width], with a tanh after it; or nil
	weights            []float32
	bias               float32
}

func (n *Native) loadRanker() (*ranker, error) {
	if n.ranker != nil {
		return n.ranker, nil
	}
	names, width := n.Spec.Graph.Ranker, n.Spec.Width
	r := &ranker{}
	var rows, biases []float32
	for values, name := range map[*[]float32]string{
		&r.pooler: names.Pooler, &r.poolerBias: names.PoolerBias, &rows: names.Weight, &biases: names.Bias,
	} {
		var err error
		*values, err = n.loader(nil).Vector(name)
		if err != nil {
			return nil, err
		}
	}
	biases = append(biases, 0, 0)
	r.weights, r.bias = rows[:width], biases[0]
	if n.ranksByAnswer() && len(rows) > width {
		r.bias -= biases[1]
		for i, no := range rows[width:][:width] {
			r.weights[i] -= no
		}
	}
	n.ranker = r
	return r, nil
}

// typesTokens reports whether a model is told which tokens are the document's. llama.cpp does not tell it.
func typesTokens(src *source.Model, spec *arch.Spec) bool {
	return spec.Pooling == arch.Rank && slices.ContainsFunc(spec.Graph.Embedding.Nodes, func(n *graph.Node) bool {
		op, ok := n.Op.(graph.Embed)
		return ok && op.By == graph.BySegment && src.Tensor(op.Table).Rows() > 1
	})
}

// IgnoreTokenTypes makes a ranker compute what it does in llama.cpp.
func (m *Model) IgnoreTokenTypes() {
	if n := m.Native(); n != nil {
		n.separator = -1
	}
}

// ranksByAnswer reports whether the score is the logit of "yes" less that of "no".
func (m *Model) ranksByAnswer() bool { return m.Spec.Pooling == arch.Rank && !m.Spec.Encoder }

// features returns what the weights multiply.
func (r *ranker) features(state []float32) []float32 {
	if r.pooler == nil {
		return state
	}
	features := make([]float32, len(state))
	copy(features, r.poolerBias)
	for i, bias := range features {
		features[i] = float32(math.Tanh(float64(simd.Dot(state, r.pooler[i*len(state):]) + bias)))
	}
	return features
}

// pooled returns the states, [tokens][Width], that a text's result is made from.
func (m *Model) pooled(states []float32) []float32 {
	switch width := m.Spec.Width; {
	case m.Spec.Pooling == arch.Mean:
		return states
	case m.Spec.Pooling == arch.LastToken || m.ranksByAnswer():
		return states[len(states)-width:]
	default:
		return states[:width]
	}
}

func (m *Model) meanState(states []float32) []float32 {
	mean := make([]float32, m.Spec.Width)
	for state := range slices.Chunk(states, len(mean)) {
		simd.Add(mean, state)
	}
	simd.Affine(mean, mean, 0, float32(len(mean))/float32(len(states)))
	return mean
}

// Summary turns the final states of one text into its result: an embedding of length 1,
// or one number, the logit of a document's relevance.
func (m *Model) Summary(states []float32) ([]float32, error) {
	result, err := m.backend.pool(states)
	if err != nil {
		return nil, err
	}
	if m.Spec.Pooling != arch.Rank {
		ToUnitLength(result)
	}
	if !simd.IsFinite(simd.Sum(result)) {
		return nil, fmt.Errorf("the result of %s is not finite: "+
			"its weights are damaged or overflow, so fetch or convert it again", m.Source.Name)
	}
	return result, nil
}

func (n *Native) pool(states []float32) ([]float32, error) {
	state := n.meanState(n.pooled(states))
	if n.Spec.Pooling != arch.Rank {
		return state, nil
	}
	r, err := n.loadRanker()
	if err != nil {
		return nil, err
	}
	return []float32{simd.Dot(r.weights, r.features(state)) + r.bias}, nil
}

// ToUnitLength scales x to a length of 1, and returns the factor. It leaves zeros alone.
func ToUnitLength(x []float32) float32 {
	factor := float32(1 / max(math.Sqrt(float64(simd.Dot(x, x))), 1e-12))
	simd.Affine(x, x, 0, factor)
	return factor
}

// Relevance turns a ranker's logit into the score that its makers give: a probability
// for a model that answers yes or no, and otherwise the logit itself.
func (m *Model) Relevance(logit float32) float32 {
	if m.ranksByAnswer() {
		return float32(1 / (1 + math.Exp(float64(-logit))))
	}
	return logit
}

// Summarize runs one text, and returns its Summary.
func (s *Session) Summarize(ctx context.Context, tokens []int32) ([]float32, error) {
	if len(tokens) == 0 {
		return nil, errNoTokens
	}
	states, err := s.model.backend.summarize(ctx, s, tokens)
	if err != nil {
		return nil, err
	}
	return s.model.Summary(states)
}

func (n *Native) summarize(ctx context.Context, s *Session, tokens []int32) ([]float32, error) {
	s.Truncate(0)
	s.Expect(len(tokens))
	var states []float32
	for batch := range slices.Chunk(tokens, n.batchLength()) {
		more, err := n.Advance(ctx, Step{Session: s, Tokens: batch, Wanted: len(batch)})
		if err != nil {
			return nil, err
		}
		states = n.pooled(append(states, more...))
	}
	return states, nil
}

// batchLength returns the most tokens of a sequence to take through a block at once.
func (m *Model) batchLength() int {
	if m.Spec.Encoder {
		return MaxTokens
	}
	return batchTokens
}
