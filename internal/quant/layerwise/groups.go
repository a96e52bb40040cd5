package layerwise

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// pendingRows is how many of a group's tokens wait to be added together. A chunk gives an
// expert so few that adding them at once would spend its time moving the sums.
const pendingRows = 256

// normCap is how many times the median's norm a token's input to an expert may count with, where the
// size of the residual stream after it is not known.
// Trained mixtures have an expert that makes the first token's huge activation, a thousand
// times the usual one. Uncapped, a few such tokens rule its sums, and their errors are mended
// with directions that ordinary tokens need.
const normCap = 10

// inputLimit returns the largest norm that counts in full, given the inputs of all of a site's
// groups on one chunk. An expert's own median would not do, since huge tokens may be most of its own.
func inputLimit(inputs []engine.Input, columns int) float32 {
	var norms []float32
	for _, in := range inputs {
		for row := range slices.Chunk(in.X, columns) {
			norms = append(norms, norm(row))
		}
	}
	return limitOf(norms)
}

func limitOf(norms []float32) float32 {
	if len(norms) == 0 || quantile(norms, 0.5) == 0 {
		return math.MaxFloat32
	}
	return normCap * quantile(norms, 0.5)
}

func norm(x []float32) float32 { return root(simd.Dot(x, x)) }

// group is the sums of one expert or head.
type group struct {
	*statistics
	x, errors, scales []float32
	limit             float32 // from inputLimit
	apart             bool    // it has seen tokens through addTo, and not whole chunks
}

func (r *Run) newGroup(names []string, limit float32) *group {
	columns := r.original.Source.Tensor(names[0]).Columns()
	return &group{
		limit: limit, statistics: &statistics{names: names, columns: columns, covariance: linalg.New(columns, columns)},
	}
}

// addTo takes in a group's inputs, and its errors if it has a place for them. A token counts as much as the
// expert's output does for it. That is times its relative weight, or without those less past the limit.
func (r *Run) addTo(g *group, held bool, in engine.Input, errors, relative []float32) {
	g.apart = true
	rows := len(in.X) / g.columns
	scales := slices.Repeat([]float32{1}, rows)
	copy(scales, in.Weights)
	if !held && len(in.Tokens) > 0 && in.Tokens[0] == 0 {
		g.sink.add(in.X[:g.columns], errors[:len(errors)/rows], scales[0]*scales[0])
	}
	for row := range scales {
		if relative != nil {
			scales[row] *= root(relative[in.Tokens[row]])
			continue
		}
		size := norm(in.X[row*g.columns:][:g.columns])
		if g.drift != nil {
			size = max(size, norm(errors[row*g.columns:][:g.columns]))
		}
		if size > g.limit {
			scales[row] *= g.limit / size
		}
	}
	if held {
		g.held.add(r.original.Pool(), in.X, errors, scales)
		return
	}
	g.x, g.errors, g.scales = append(g.x, in.X...), append(g.errors, errors...), append(g.scales, scales...)
	g.tokens, g.weight = g.tokens+rows, g.weight+float64(simd.Dot(scales, scales))
	if len(g.scales) >= pendingRows {
		r.flush(g)
	}
}

func (r *Run) flush(g *group) {
	if len(g.scales) > 0 {
		r.accumulate(g.statistics, g.x, g.errors, g.scales)
	}
	g.x, g.errors, g.scales = g.x[:0], g.errors[:0], g.scales[:0]
}

// finishGroup makes a group's sums ready to factor, however few tokens it saw. The prior
// is all tokens' covariance, where the experts read the same vector; it counts for as many
// tokens as it has columns. Without one, the prior is that all columns are alike.
// firstWeight is what a chunk's first token counts, before the router's weight.
func (r *Run) finishGroup(g *group, prior *statistics, firstWeight float64) {
	r.flush(g)
	g.settle()
	seen, weight := float64(g.tokens), 1.0
	if g.weight > 0 {
		weight = g.weight / seen
	}
	tokens := max(seen, 1) // as many as would leave this much noise
	if prior != nil {
		imagined := float64(g.columns)
		g.covariance.AddScaled(prior.covariance, float32(imagined*weight/prior.weight))
		tokens = (seen + imagined) * (seen + imagined) / (seen + imagined*imagined/float64(prior.tokens))
	} else {
		flat := float32(imatrixfile.PriorTokens/tokens) *
			simd.Sum(g.covariance.Diagonal(g.columns)) / float32(g.columns)
		for column := 0; column < g.columns && seen < imatrixfile.PriorTokens; column++ {
			*g.covariance.At(column, column) += flat
		}
	}
	r.damp(g.statistics, tokens, firstWeight*g.sink.weight)
}

// prior returns the sums over the first chunks of a stream for finishGroup, or nil.
func (r *Run) prior(
	ctx context.Context, site *graph.Site, names []string, b *engine.Block, states *stream, chunks int,
) (*statistics, error) {
	if !site.ReadsDispatch() {
		return nil, nil
	}
	s := r.newStatistics(names)
	for chunk := range chunks {
		hidden, err := states.get(chunk)
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			return nil, err
		}
		r.add(s, b.TokenInput(site, hidden), nil, nil)
	}
	s.settle()
	return s, nil
}
