package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/dense"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/importance"
	"github.com/zenlm/zq/internal/simd"
)

// block takes both streams through one block. With fresh it quantizes each stage on
// the way; without, the twin already has the block's tensors.
func (q *quantizer) block(ctx context.Context, layer int, fresh bool) error {
	original, err := q.original.LoadBlock(layer)
	if err != nil {
		return err
	}
	twin, err := q.twin.LoadBlock(layer)
	if err != nil {
		return err
	}
	for _, stage := range original.Stages {
		step := q.stage
		if stage.Grouped() {
			step = q.groupedStage
		}
		if err := step(ctx, stageWork{stage, stage.Tensors(q.original.Source, layer), original, twin, fresh}); err != nil {
			return err
		}
		if original.Ends(stage) && !original.AddsToStream(stage) {
			if err := q.complete(ctx, layer, stage, original, twin); err != nil {
				return err
			}
		}
	}
	return nil
}

// stageWork is one stage of one block.
type stageWork struct {
	engine.Stage
	names          []string
	original, twin *engine.Block
	fresh          bool
}

func (q *quantizer) stage(ctx context.Context, w stageWork) error {
	var sums *statistics
	adds := w.original.AddsToStream(w.Stage)
	if w.fresh {
		sums = q.stageStatistics(adds, w.names)
	}
	for chunk := range q.Chunks {
		if err := cmp.Or(q.observe(w.Stage, chunk, w.original, w.twin, sums), ctx.Err()); err != nil {
			return err
		}
		q.step(1)
	}
	if sums != nil {
		if err := q.finishStage(ctx, w.Stage, sums); err != nil {
			return err
		}
	}
	if w.fresh {
		if err := q.round(ctx, w.names, sums); err != nil {
			return err
		}
		if err := w.twin.Reload(w.Stage); err != nil {
			return err
		}
	}
	if !adds {
		return nil
	}
	return q.advance(ctx, w.twin, w.Stage, sums != nil)
}

// step counts some chunks' passage through a stage.
func (q *quantizer) step(chunks float64) {
	q.done += chunks
	q.Progress.Steps("quantizing", int64(q.done+0.5), q.steps)
}

// complete takes both streams through half a block that no stage's output is simply added to.
func (q *quantizer) complete(ctx context.Context, layer int, stage engine.Stage, original, twin *engine.Block) error {
	var reach []float32
	if experts := q.original.Spec.Experts; experts.In(layer) && stage != engine.AttentionOut {
		reach = make([]float32, experts.Count)
		q.Reach = append(q.Reach, importance.Entry{Name: engine.ExpertsOut.Tensors(q.original.Source, layer)[0], Counts: reach})
	}
	for chunk := range q.Chunks {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		original.Complete(stage, wanted)
		if twin.Complete(stage, actual); reach != nil {
			twin.AddReach(reach)
		}
		if err := q.wanted.keep(chunk); err != nil {
			return err
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// stageStatistics returns empty sums for those of a stage's matrices that take
// feedback, or nil if none does.
func (q *quantizer) stageStatistics(addsToStream bool, names []string) *statistics {
	if names = q.withFeedback(names); len(names) == 0 {
		return nil
	}
	s := q.newStatistics(names)
	if addsToStream {
		s.shortfall = dense.New(s.columns, q.width)
	} else {
		s.drift = dense.New(s.columns, s.columns)
	}
	return s
}

func (q *quantizer) withFeedback(names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return block.IsFloat(q.types[name]) })
}

// observe adds one chunk to a stage's sums, which may be nil, and takes the original's
// stream past the stage.
func (q *quantizer) observe(stage engine.Stage, chunk int, original, twin *engine.Block, s *statistics) error {
	if s == nil && !original.AddsToStream(stage) {
		return nil
	}
	wanted, actual, err := q.states(chunk)
	if err != nil {
		return err
	}
	target := original.Input(stage, wanted)
	if !original.AddsToStream(stage) {
		q.addWithDrift(s, target, twin.Input(stage, actual))
		return nil
	}

	// The shortfall is the original's stream after the stage, less what the original
	// matrix makes of the twin's stream and input.
	start := wanted
	if q.MendStream {
		start = actual
	}
	shortfall := append(q.scratch.difference[:0], start...)
	q.scratch.difference = shortfall
	original.AddOutput(stage, target, wanted)
	if s != nil {
		x := twin.Input(stage, actual)
		original.AddOutput(stage, x, shortfall)
		q.subtract(wanted, shortfall)
		q.add(s, x, shortfall, q.relativeWeights(wanted))
		if chunk < len(q.kept) {
			q.kept[chunk] = append(q.kept[chunk][:0], x...)
		}
	}
	return q.wanted.keep(chunk)
}

func (q *quantizer) states(chunk int) (wanted, actual []float32, err error) {
	if wanted, err = q.wanted.get(chunk); err == nil {
		actual, err = q.actual.get(chunk)
	}
	return wanted, actual, err
}

// relativeWeights returns 1 over each state's mean square, or nil. All that follows
// sees a state through a norm, so an error counts by its share of the state.
func (r *Run) relativeWeights(states []float32) (weights []float32) {
	if !r.Relative {
		return nil
	}
	for state := range slices.Chunk(states, r.width) {
		weights = append(weights, 1/(simd.Dot(state, state)/float32(r.width)+r.original.Spec.Epsilon+1e-12))
	}
	return weights
}

// addWithDrift adds the twin's inputs x, and how far they are from the original's.
func (q *quantizer) addWithDrift(s *statistics, original, x []float32) {
	q.scratch.difference = append(q.scratch.difference[:0], x...)
	q.subtract(original, q.scratch.difference)
	q.add(s, x, q.scratch.difference, nil)
}

// advance takes the twin's stream past a stage that adds to it. observed says that
// the kept inputs are this stage's.
func (q *quantizer) advance(ctx context.Context, twin *engine.Block, stage engine.Stage, observed bool) error {
	for chunk := range q.Chunks {
		hidden, err := q.actual.get(chunk)
		if err != nil {
			return err
		}
		if observed && chunk < len(q.kept) {
			twin.AddOutput(stage, q.kept[chunk], hidden)
		} else {
			twin.AddOutput(stage, twin.Input(stage, hidden), hidden)
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
