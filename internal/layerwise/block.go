package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/dense"
	"github.com/zenlm/zq/internal/engine"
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
	for stage := range engine.Stages {
		names := stage.Tensors(q.original.Source, layer)
		var sums *statistics
		if fresh {
			if sums, err = q.stageStatistics(ctx, stage.AddsToStream(), names); err != nil {
				return err
			}
		}
		for chunk := range q.Chunks {
			if err := q.observe(stage, chunk, original, twin, sums); err != nil {
				return err
			}
			q.done++
			q.Progress.Steps("quantizing", q.done, q.steps)
			if err := ctx.Err(); err != nil {
				return err
			}
		}
		if fresh {
			if err := q.round(ctx, names, sums); err != nil {
				return err
			}
			if twin, err = q.twin.LoadBlock(layer); err != nil {
				return err
			}
		}
		if stage.AddsToStream() {
			if err := q.advance(ctx, q.actual, twin, stage); err != nil {
				return err
			}
		}
	}
	return nil
}

// stageStatistics returns empty sums for those of a stage's matrices that take
// feedback, or nil if none does.
func (q *quantizer) stageStatistics(ctx context.Context, addsToStream bool, names []string) (*statistics, error) {
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !block.Calibrated(q.types[name]) })
	if len(names) == 0 {
		return nil, nil
	}
	weights, err := q.tokenWeights(ctx, names)
	s := q.newStatistics(names, weights)
	if addsToStream {
		s.shortfall = dense.New(s.columns, q.width)
	} else {
		s.drift = dense.New(s.columns, s.columns)
	}
	return s, err
}

// observe adds one chunk to a stage's sums, which may be nil, and takes the original's
// stream past the stage.
func (q *quantizer) observe(stage engine.Stage, chunk int, original, twin *engine.Block, s *statistics) error {
	if s == nil && !stage.AddsToStream() {
		return nil
	}
	wanted, actual, err := q.states(chunk)
	if err != nil {
		return err
	}
	target := original.Input(stage, wanted)
	if !stage.AddsToStream() {
		q.addWithDrift(s, chunk, target, twin.Input(stage, actual))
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
		q.add(s, chunk, x, shortfall, q.relativeWeights(wanted))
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
func (q *quantizer) relativeWeights(states []float32) (weights []float32) {
	if q.Weighting != Relative {
		return nil
	}
	for state := range slices.Chunk(states, q.width) {
		weights = append(weights, 1/(simd.Dot(state, state)/float32(q.width)+q.original.Spec.Epsilon+1e-12))
	}
	return weights
}

// addWithDrift adds the twin's inputs x, and how far they are from the original's.
func (q *quantizer) addWithDrift(s *statistics, chunk int, original, x []float32) {
	q.scratch.difference = append(q.scratch.difference[:0], x...)
	q.subtract(original, q.scratch.difference)
	q.add(s, chunk, x, q.scratch.difference, nil)
}

// advance takes a stream past a stage that adds to it.
func (q *quantizer) advance(ctx context.Context, s *stream, b *engine.Block, stage engine.Stage) error {
	for chunk := range q.Chunks {
		hidden, err := s.get(chunk)
		if err != nil {
			return err
		}
		b.AddOutput(stage, b.Input(stage, hidden), hidden)
		if err := cmp.Or(s.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
