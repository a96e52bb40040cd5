package score

import (
	"cmp"
	"math"
	"slices"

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

func (r *run) pooledSample(index int, s Sample) {
	for i, m := range r.models {
		summary := &r.summaries[i]
		summary.Pooled.add(m.states[index], r.base.(*live).states[index])
		summary.Chunks, summary.Tokens = summary.Chunks+1, summary.Tokens+len(s.Tokens)
	}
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
