package layerwise

import (
	"context"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/model/graph"
)

// withRouter puts a site for the block's router before that of the first experts. A router stays in floats,
// but is aimed like any matrix, so that fewer tokens go to other experts than in the original.
func (q *quantizer) withRouter(b *graph.Block, sites []*graph.Site) []*graph.Site {
	first := slices.IndexFunc(sites, (*graph.Site).ReadsDispatch)
	if first < 0 || q.Bases != nil {
		return sites
	}
	router := b.Route.Inputs[0]
	op, ok := router.Op.(graph.Linear)
	if !ok || op.Columns%linalg.Tile != 0 {
		return sites
	}
	site := &graph.Site{Input: router.Inputs[0], Linears: []*graph.Node{router}, Stream: sites[first].Stream}
	return slices.Insert(slices.Clone(sites), first, site)
}

func isRouter(site *graph.Site) bool { return site.Linears[0].Op.(graph.Linear).Router }

// stack is a site of experts or heads, on its way to being rounded.
type stack struct {
	*quantizer
	siteWork
	names   []string
	count   int
	prior   *statistics
	limit   float32
	known   settings
	routes  routes
	rounded map[string][]byte
	// firstWeight is for Run.finishGroup.
	firstWeight float64
	// mending is nil unless the groups are experts that add to the residual stream.
	mending *mending
}

// groupedSite is site for experts or heads.
func (q *quantizer) groupedSite(ctx context.Context, w siteWork) error {
	s := &stack{
		quantizer: q, siteWork: w, names: q.withFeedback(w.Tensors()), count: w.Groups(),
		known: settings{}, rounded: map[string][]byte{}, routes: newRoutes(w.original.Graph, w.Site, len(q.Chunks)),
	}
	if !w.fresh || len(s.names) == 0 {
		q.step(float64(len(q.Chunks)))
		q.stepRounding(1)
	} else if err := s.roundAll(ctx); err != nil {
		return err
	}
	if !w.fresh {
		return nil
	}
	if err := q.replace(ctx, w.Tensors(), s.rounded); err != nil {
		return err
	}
	return w.student.Reload(w.Site)
}

func (s *stack) roundAll(ctx context.Context) (err error) {
	s.firstWeight, err = s.firstTokenRatio(ctx, s.names)
	if err != nil {
		return err
	}
	if s.ExpertScale != 0 {
		return s.mendStream(ctx)
	}
	if err := s.passes.startGroups(ctx, s); err != nil {
		return err
	}
	return s.roundGroups(ctx, 0, s.count)
}

func (s *stack) op() graph.Linear { return s.Linears[0].Op.(graph.Linear) }

// roundGroups rounds some groups, as many at a time as the memory has room for.
// The bytes do not depend on how many that is.
func (s *stack) roundGroups(ctx context.Context, first, end int) error {
	columns, errorWidth := s.op().Columns, s.op().Columns
	if s.mending != nil {
		errorWidth = s.width
	}
	held := (len(s.Chunks) - s.fitted) * s.length
	if experts := s.Run.original.Spec.Experts; s.op().Experts > 0 {
		held = held * experts.Used / s.count
	}
	groupBytes := 4 * int64(columns+errorWidth) * int64(columns+2*pendingRows+held)
	together := int(max(1, min(int64(s.count), s.Memory/groupBytes)))
	for ; first < end; first += together {
		runtime.GC() // the last sums
		groups := make([]*group, min(together, end-first))
		for i := range groups {
			groups[i] = s.newGroup(s.names, s.limit)
			if s.mending != nil {
				groups[i].shortfall = linalg.New(columns, errorWidth)
			} else {
				groups[i].drift = linalg.New(columns, columns)
			}
		}
		if err := s.passes.observeGroups(ctx, s, first, groups); err != nil {
			return err
		}
		for i, g := range groups {
			s.finishGroup(g, s.prior, s.firstWeight)
			if err := s.roundGroup(ctx, g.statistics, first+i, s.known, s.rounded); err != nil {
				return err
			}
			s.stepRounding(1 / float64(s.count))
			groups[i] = nil
			mmap.Release() // of the rows that were read
		}
	}
	return nil
}
