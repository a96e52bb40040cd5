package kld

import (
	"cmp"
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"

	"github.com/zenlm/zq/internal/compute/simd"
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
		p.addPair(result[0], base[0])
		return
	}
	cosine := 1.0 // from the distance, which is exactly 0 for equal vectors
	for i, v := range result {
		cosine -= math.Pow(float64(v-base[i]), 2) / 2
	}
	p.Cosine.add(cosine)
	p.LeastCosine = min(p.LeastCosine, cosine)
	if len(p.embeddings) == pairedChunks {
		return
	}
	for i, earlier := range p.embeddings {
		p.addPair(simd.Dot(result, earlier), simd.Dot(base, p.baseEmbeddings[i]))
	}
	p.embeddings = append(p.embeddings, result)
	p.baseEmbeddings = append(p.baseEmbeddings, base)
}

func (p *Pooled) addPair(value, base float32) {
	p.values = append(p.values, value)
	p.baseValues = append(p.baseValues, base)
}

func (p *Pooled) finish() {
	varies := func(values []float32) bool { return len(values) > 0 && slices.Min(values) != slices.Max(values) }
	switch {
	case !varies(p.baseValues):
	case !varies(p.values):
		p.RankCorrelation = new(0.0) // a model that scores all alike has lost the order
	default:
		p.RankCorrelation = new(stat.Correlation(ranksOf(p.values), ranksOf(p.baseValues), nil))
	}
}

// ranksOf gives equal values the mean of their ranks.
func ranksOf(values []float32) []float64 {
	order, ranks := make([]int, len(values)), make([]float64, len(values))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(values[a], values[b]) })
	for first, end := 0, 0; first < len(order); first = end {
		for end < len(order) && cmp.Compare(values[order[end]], values[order[first]]) == 0 {
			end++
		}
		for _, i := range order[first:end] {
			ranks[i] = float64(first+end) / 2
		}
	}
	return ranks
}
