package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// block takes both streams through one block. With fresh it quantizes each site on
// the way; without, the student already has the block's tensors.
func (q *quantizer) block(ctx context.Context, layer int, fresh bool) error {
	original, err := q.reference.LoadBlock(layer)
	if err != nil {
		return err
	}
	student, err := q.student.LoadBlock(layer)
	if err != nil {
		return err
	}
	for _, sublayer := range original.Sublayers {
		for _, site := range q.withRouter(original.Graph, sublayer.Sites) {
			step := q.site
			if site.Groups() > 0 {
				step = q.groupedSite
			}
			if err := step(ctx, siteWork{site, sublayer, original, student, fresh}); err != nil {
				return err
			}
		}
		if !sublayer.AddsLastSite() {
			if err := q.complete(ctx, sublayer, original, student); err != nil {
				return err
			}
		}
	}
	return nil
}

// siteWork is one site of one block.
type siteWork struct {
	*graph.Site
	sublayer          *graph.Sublayer
	original, student *engine.Block
	fresh             bool
}

func (q *quantizer) site(ctx context.Context, w siteWork) error {
	var sums *statistics
	adds := w.StreamScale != 0
	if w.fresh {
		sums = q.siteStatistics(adds, w.Tensors())
	}
	if w.fresh && isRouter(w.Site) {
		sums = q.newStatistics(w.Tensors())
		sums.drift = linalg.New(sums.columns, sums.columns)
	}
	for chunk := range q.Chunks {
		if err := q.observe(w, chunk, sums); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if !isRouter(w.Site) {
			q.step(1)
		}
	}
	if sums != nil {
		if err := q.finishSite(ctx, sums, feedsSinkToken(w.original.Graph, w.Site)); err != nil {
			return err
		}
	}
	if w.fresh {
		if err := q.round(ctx, w.Tensors(), sums); err != nil {
			return err
		}
		if err := w.student.Reload(w.Site); err != nil {
			return err
		}
	}
	if !adds {
		return nil
	}
	return q.advance(ctx, w.student, w.Site, sums != nil)
}

// step counts some chunks' passage through a site.
func (q *quantizer) step(chunks float64) {
	q.done += chunks
	q.Progress.Steps("quantizing", min(int64(q.done+0.5), q.steps), q.steps)
}

// complete takes both streams through a sublayer that does more than add a site's output.
func (q *quantizer) complete(ctx context.Context, sublayer *graph.Sublayer, original, student *engine.Block) error {
	var reach []float32
	for _, site := range sublayer.Sites {
		if site.Input.Routed && site.ReadsActivations() {
			reach = make([]float32, site.Groups())
			q.Reach = append(q.Reach, imatrixfile.Entry{Name: site.Tensors()[0], Counts: reach})
		}
	}
	for chunk := range q.Chunks {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		if !q.wantedIsPast {
			original.Complete(sublayer, wanted)
		}
		student.Complete(sublayer, actual)
		if reach != nil {
			for _, expert := range student.Routing().Chosen {
				reach[expert]++
			}
		}
		if err := q.wanted.keep(chunk); err != nil {
			return err
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	q.wantedIsPast = false
	return nil
}

// siteStatistics returns empty sums for those of a site's matrices that take
// feedback, or nil if none does.
func (q *quantizer) siteStatistics(addsToStream bool, names []string) *statistics {
	names = q.withFeedback(names)
	if len(names) == 0 {
		return nil
	}
	s := q.newStatistics(names)
	if addsToStream {
		s.shortfall = linalg.New(s.columns, q.width)
	} else {
		s.drift = linalg.New(s.columns, s.columns)
	}
	return s
}

func (q *quantizer) withFeedback(names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		copied := q.types[name] == gguf.MXFP4 && q.original.Source.Tensor(name).Type == gguf.MXFP4
		return copied || quantblock.IsFloat(q.types[name])
	})
}

// observe adds one chunk to a site's sums, which may be nil, and takes the original's
// stream past the site.
func (q *quantizer) observe(w siteWork, chunk int, s *statistics) error {
	site, original, student := w.Site, w.original, w.student
	if s == nil && site.StreamScale == 0 {
		return nil
	}
	wanted, actual, err := q.states(chunk)
	if err != nil {
		return err
	}
	target := original.Input(site, wanted)
	if site.StreamScale == 0 {
		q.addWithDrift(s, chunk, target, student.Input(site, actual))
		return nil
	}

	// The shortfall is the original's stream after the site, less what the original
	// matrix makes of the student's stream and input.
	shortfall := append(q.scratch.difference[:0], actual...)
	q.scratch.difference = shortfall
	original.AddOutput(site, target, wanted)
	if s != nil {
		x := student.Input(site, actual)
		original.AddOutput(site, x, shortfall)
		q.subtract(wanted, shortfall)
		if site.StreamScale != 1 { // the matrix mends it before that scale
			simd.Affine(shortfall, shortfall, 0, 1/site.StreamScale)
		}
		q.take(s, chunk, x, shortfall, q.relativeWeights(wanted))
		if chunk < len(q.kept) {
			q.kept[chunk] = append(q.kept[chunk][:0], x...)
		}
	}
	return q.wanted.keep(chunk)
}

func (q *quantizer) states(chunk int) (wanted, actual []float32, err error) {
	wanted, err = q.wanted.get(chunk)
	if err == nil {
		actual, err = q.actual.get(chunk)
	}
	return wanted, actual, err
}

// relativeWeights returns 1 over each state's mean square. All that follows
// sees a state through a norm, so an error counts by its share of the state.
func (r *Run) relativeWeights(states []float32) (weights []float32) {
	for state := range slices.Chunk(states, r.width) {
		weights = append(weights, 1/(simd.Dot(state, state)/float32(r.width)+r.original.Spec.Epsilon+1e-12))
	}
	return weights
}

// addWithDrift adds the student's inputs x, and how far they are from the original's.
func (q *quantizer) addWithDrift(s *statistics, chunk int, original, x []float32) {
	q.scratch.difference = append(q.scratch.difference[:0], x...)
	q.subtract(original, q.scratch.difference)
	q.take(s, chunk, x, q.scratch.difference, nil)
}

// advance takes the student's stream past a site that adds to it. observed says that
// the kept inputs are this site's.
func (q *quantizer) advance(ctx context.Context, student *engine.Block, site *graph.Site, observed bool) error {
	for chunk := range q.Chunks {
		hidden, err := q.actual.get(chunk)
		if err != nil {
			return err
		}
		if observed && chunk < len(q.kept) {
			student.AddOutput(site, q.kept[chunk], hidden)
		} else {
			student.AddOutput(site, student.Input(site, hidden), hidden)
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
