package layerwise

import (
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
	passes, err := q.passesFor(layer, original, student)
	if err != nil {
		return err
	}
	for _, sublayer := range original.Sublayers {
		w := siteWork{sublayer: sublayer, original: original, student: student, passes: passes, fresh: fresh}
		for _, site := range q.withRouter(original.Graph, sublayer.Sites) {
			step := q.site
			if site.Groups() > 0 {
				step = q.groupedSite
			}
			w.Site, q.progress.current = site, q.effortAt(site)
			if err := step(ctx, w); err != nil {
				return err
			}
		}
		if !sublayer.AddsLastSite() {
			if err := q.complete(ctx, w); err != nil {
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
	passes            passes
	fresh             bool
}

// passes take the whole text through parts of a block, in both models. They report their progress.
type passes interface {
	// observe adds to a site's sums, which may be nil. If the site adds to the stream, the original's goes past it.
	observe(ctx context.Context, w siteWork, s *statistics) error
	// advance then takes the student's stream past it. observed says that there were sums.
	advance(ctx context.Context, w siteWork, observed bool) error
	// complete takes the student's stream through any other sublayer, and the original's unless wantedIsPast.
	// It counts each expert's tokens in reach, which may be nil.
	complete(ctx context.Context, w siteWork, reach []float32) error

	// A stack begins with startMending if it has a mending, which sets the relative weights, and otherwise with
	// startGroups, which sets the prior.
	startGroups(ctx context.Context, s *stack) error
	startMending(ctx context.Context, s *stack) error
	// observeGroups fills the sums of the groups from first on.
	observeGroups(ctx context.Context, s *stack, first int, groups []*group) error
	// takeInWave adds to what is missing the change that rounding made in the wave's experts.
	takeInWave(ctx context.Context, s *stack) error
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
	if err := w.passes.observe(ctx, w, sums); err != nil {
		return err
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
	q.stepRounding(1)
	if !adds {
		return nil
	}
	return w.passes.advance(ctx, w, sums != nil)
}

// complete takes both streams through a sublayer that does more than add a site's output.
func (q *quantizer) complete(ctx context.Context, w siteWork) error {
	var reach []float32
	for _, site := range w.sublayer.Sites {
		if site.Input.Routed && site.ReadsActivations() {
			reach = make([]float32, site.Groups())
			q.Reach = append(q.Reach, imatrixfile.Entry{Name: site.Tensors()[0], Counts: reach})
		}
	}
	err := w.passes.complete(ctx, w, reach)
	q.wantedIsPast = false
	return err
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
		weights = append(weights, r.relativeWeight(simd.Dot(state, state)))
	}
	return weights
}

func (r *Run) relativeWeight(squares float32) float32 {
	return 1 / (squares/float32(r.width) + r.original.Spec.Epsilon + 1e-12)
}

// addWithDrift adds the student's inputs x, and how far they are from the original's.
func (q *quantizer) addWithDrift(s *statistics, chunk int, original, x []float32) {
	q.scratch.difference = q.difference(q.scratch.difference, original, x)
	q.take(s, chunk, x, q.scratch.difference, nil)
}
