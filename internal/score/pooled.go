package score

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/simd"
)

// pairedChunks bounds the embeddings whose similarities are ranked.
const pairedChunks = 256

// Pooled compares the results of a model that embeds or ranks with its base's.
type Pooled struct {
	Ranks bool
	// Cosine is that between the two embeddings of a text.
	Cosine      Mean
	LeastCosine float64
	// ScoreError is the distance between the two logits of a query and a document.
	ScoreError Mean
	// RankCorrelation is Spearman's, of the scores or of the similarities among the texts.
	// It is nil if there are too few.
	RankCorrelation *float64

	values, baseValues         []float32
	embeddings, baseEmbeddings [][]float32
}

func (r *run) pooledGroup(ctx context.Context, chunks [][]int32, sweep engine.SweepOptions) error {
	var results [2][][]float32
	for i, m := range []*engine.Model{r.Model, r.Base} {
		states, err := m.Sweep(ctx, chunks, sweep)
		for j := 0; err == nil && j < len(states); j++ {
			states[j], err = m.Summary(states[j])
		}
		if results[i] = states; err != nil {
			return err
		}
	}
	for i, tokens := range chunks {
		r.Pooled.add(results[0][i], results[1][i])
		r.Chunks, r.Tokens = r.Chunks+1, r.Tokens+len(tokens)
		if err := sweep.Step(); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pooled) add(result, base []float32) {
	if p.Ranks {
		p.ScoreError.add(math.Abs(float64(result[0] - base[0])))
		p.values, p.baseValues = append(p.values, result[0]), append(p.baseValues, base[0])
		return
	}
	cosine := 1.0 // from the distance, which is exactly 0 for equal vectors
	for i, v := range result {
		cosine -= math.Pow(float64(v-base[i]), 2) / 2
	}
	p.Cosine.add(cosine)
	if p.LeastCosine = min(p.LeastCosine, cosine); len(p.embeddings) == pairedChunks {
		return
	}
	for i, earlier := range p.embeddings {
		p.values, p.baseValues = append(p.values, simd.Dot(result, earlier)), append(p.baseValues, simd.Dot(base, p.baseEmbeddings[i]))
	}
	p.embeddings, p.baseEmbeddings = append(p.embeddings, result), append(p.baseEmbeddings, base)
}

func (p *Pooled) finish() {
	var product, squares, baseSquares float64
	base := centredRanks(p.baseValues)
	for i, rank := range centredRanks(p.values) {
		product, squares, baseSquares = product+rank*base[i], squares+rank*rank, baseSquares+base[i]*base[i]
	}
	if baseSquares > 0 {
		p.RankCorrelation = new(product / math.Sqrt(max(squares, 1e-300)*baseSquares))
	}
}

// centredRanks gives equal values the mean of their ranks.
func centredRanks(values []float32) []float64 {
	order, ranks := make([]int, len(values)), make([]float64, len(values))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(values[a], values[b]) })
	for first, end := 0, 0; first < len(order); first = end {
		for end < len(order) && values[order[end]] == values[order[first]] {
			end++
		}
		for _, i := range order[first:end] {
			ranks[i] = float64(first+end-len(order)) / 2
		}
	}
	return ranks
}
