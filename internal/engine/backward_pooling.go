package engine

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
)

// poolingGradient returns the gradient of a chunk's loss at its final states, for a model that embeds or ranks.
func (b *backward) poolingGradient(_ context.Context, chunk int) ([]float32, error) {
	width, all := b.Spec.Width, b.results[chunk].States
	states := b.pooled(all)
	slope := b.meanState(states)
	if b.Spec.Pooling == arch.Rank {
		r, err := b.loadRanker()
		if err != nil {
			return nil, err
		}
		slope = r.slope(slope)
	} else {
		slope = embeddingSlope(slope, projection(b.options.Seed, b.options.FirstChunk+chunk, width))
	}
	g := make([]float32, len(all))
	for row := range slices.Chunk(b.pooled(g), width) {
		simd.Affine(row, slope, 0, float32(width)/float32(len(states)))
	}
	return g, nil
}

// projection returns the random direction along which a chunk's embedding is measured.
func projection(seed uint64, chunk, width int) []float32 {
	random, direction := rand.New(rand.NewPCG(seed, uint64(chunk))), make([]float32, width)
	for i := range direction {
		direction[i] = float32(2*random.IntN(2) - 1)
	}
	return direction
}

// embeddingSlope returns the gradient of direction · v/|v|, in the place of v.
func embeddingSlope(v, direction []float32) []float32 {
	factor := ToUnitLength(v)
	simd.Affine(v, v, 0, -simd.Dot(v, direction))
	simd.Add(v, direction)
	simd.Affine(v, v, 0, factor)
	return v
}

// slope returns the gradient of the score at a state.
func (r *ranker) slope(state []float32) []float32 {
	if r.pooler == nil {
		return r.weights
	}
	slope, row := make([]float32, len(state)), make([]float32, len(state))
	for i, feature := range r.features(state) {
		simd.Affine(row, r.pooler[i*len(state):], 0, r.weights[i]*(1-feature*feature))
		simd.Add(slope, row)
	}
	return slope
}
