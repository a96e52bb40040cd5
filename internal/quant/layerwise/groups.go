package layerwise

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/quant/gptq"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// pendingRows is how many of a group's tokens wait to be added together. A chunk gives an
// expert so few that adding them at once would spend its time moving the sums.
const pendingRows = 256

// normCap is how many times the median's norm a token's input to an expert may count with.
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
	if len(norms) == 0 || quantile(norms, 0.5) == 0 {
		return math.MaxFloat32
	}
	return normCap * quantile(norms, 0.5)
}

func norm(x []float32) float32 { return float32(math.Sqrt(float64(simd.Dot(x, x)))) }

// group is the sums of one expert or head.
type group struct {
	*statistics
	x, errors, scales []float32
	limit             float32 // from inputLimit
}

func (r *Run) newGroup(names []string, limit float32, drift bool) *group {
	columns := r.original.Source.Tensor(names[0]).Columns()
	g := &group{
		limit: limit, statistics: &statistics{names: names, columns: columns, covariance: linalg.New(columns, columns)},
	}
	if drift {
		g.drift = linalg.New(columns, columns)
	}
	return g
}

// addTo takes in a group's inputs, and if it has a drift the original's too. A token counts
// as much as the expert's output does for it, and less if its norm is past the limit.
func (r *Run) addTo(g *group, in engine.Input, original []float32) {
	rows := len(in.X) / g.columns
	for row := range rows {
		scale := float32(1)
		if in.Weights != nil {
			scale = in.Weights[row]
		}
		g.weight += float64(scale * scale)
		size := norm(in.X[row*g.columns:][:g.columns])
		if original != nil {
			size = max(size, norm(original[row*g.columns:][:g.columns]))
		}
		if size > g.limit {
			scale *= g.limit / size
		}
		g.scales = append(g.scales, scale)
	}
	g.x, g.tokens = append(g.x, in.X...), g.tokens+rows
	if g.drift != nil {
		g.errors = append(g.errors, in.X...)
		r.subtract(original, g.errors[len(g.errors)-len(in.X):])
	}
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
func (r *Run) finishGroup(g *group, prior *statistics) {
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
	shrink := r.Shrink * float32(float64(g.columns)/tokens)
	g.damping = gptq.Damping(g.covariance.Diagonal(g.columns), medianDamping, shrink)
	g.covariance.Mirror(r.original.Pool())
}

// groupedSite is site for experts or heads, as many at a time as the memory has room for.
// The bytes do not depend on how many that is.
func (q *quantizer) groupedSite(ctx context.Context, w siteWork) error {
	names, rounded := q.withFeedback(w.Tensors()), map[string][]byte{}
	if !w.fresh || len(names) == 0 {
		q.step(float64(len(q.Chunks)))
	} else if err := q.roundGroups(ctx, w, names, rounded); err != nil {
		return err
	}
	if !w.fresh {
		return nil
	}
	if err := q.replace(ctx, w.Tensors(), rounded); err != nil {
		return err
	}
	return w.student.Reload(w.Site)
}

func (q *quantizer) roundGroups(ctx context.Context, w siteWork, names []string, rounded map[string][]byte) error {
	t := q.original.Source.Tensor(names[0])
	prior, err := q.prior(ctx, w.Site, names, w.student, q.actual, len(q.Chunks))
	if err != nil {
		return err
	}
	count, groupBytes := t.Rows()/t.Shape[1], 8*int64(t.Columns())*int64(t.Columns()+2*pendingRows)
	hidden, err := q.actual.get(0)
	if err != nil {
		return err
	}
	limit := inputLimit(w.student.Inputs(w.Site, hidden, 0, count, nil), t.Columns())
	together := int(max(1, min(int64(count), q.Memory/groupBytes)))
	for first := 0; first < count; first += together {
		runtime.GC() // the last sums
		end := min(count, first+together)
		var groups []*group
		for range end - first {
			groups = append(groups, q.newGroup(names, limit, true))
		}
		for chunk := range q.Chunks {
			wanted, actual, err := q.states(chunk)
			err = cmp.Or(err, ctx.Err())
			if err != nil {
				return err
			}
			inputs := w.student.Inputs(w.Site, actual, first, end, nil)
			for i, original := range w.original.Inputs(w.Site, wanted, first, end, w.student) {
				q.addTo(groups[i], inputs[i], original.X)
			}
			q.step(float64(end-first) / float64(count))
		}
		for i, g := range groups {
			q.finishGroup(g, prior)
			if err := q.roundGroup(ctx, g.statistics, first+i, rounded); err != nil {
				return err
			}
		}
	}
	return nil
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
