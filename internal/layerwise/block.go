package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/dense"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/matrix"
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
		var sums []*statistics
		if fresh {
			if sums, err = q.stageStatistics(ctx, stage, names); err != nil {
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

// stageStatistics returns empty sums for those of a stage's matrices that take feedback.
func (q *quantizer) stageStatistics(ctx context.Context, stage engine.Stage, names []string) ([]*statistics, error) {
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !block.Calibrated(q.types[name]) })
	var sums []*statistics
	size := max(1, len(names))
	if q.PerTensor {
		size = 1
	}
	for sharers := range slices.Chunk(names, size) {
		weights, err := q.tokenWeights(ctx, sharers)
		if err != nil {
			return nil, err
		}
		s := q.newStatistics(sharers, weights)
		switch {
		case q.Aim == 0:
		case stage.AddsToStream():
			s.shortfall = dense.New(s.columns, q.width)
		default:
			s.drift = dense.New(s.columns, s.columns)
		}
		sums = append(sums, s)
	}
	return sums, nil
}

// observe adds one chunk to a stage's sums, and takes the original's stream past the stage.
func (q *quantizer) observe(stage engine.Stage, chunk int, original, twin *engine.Block, sums []*statistics) error {
	if len(sums) == 0 && !stage.AddsToStream() {
		return nil
	}
	wanted, err := q.wanted.get(chunk)
	if err != nil {
		return err
	}
	actual, err := q.actual.get(chunk)
	if err != nil {
		return err
	}
	target := original.Input(stage, wanted)
	if !stage.AddsToStream() {
		q.addWithDrift(chunk, target, twin.Input(stage, actual), sums)
		return nil
	}

	// The shortfall is the original's stream after the stage, less what the original
	// matrix makes of the twin's stream and input.
	start := wanted
	if q.MendStream {
		start = actual
	}
	q.scratch.difference = append(q.scratch.difference[:0], start...)
	original.AddOutput(stage, target, wanted)
	for _, s := range sums {
		x := q.asKernelsSee(twin.Input(stage, actual), s)
		original.AddOutput(stage, x, q.scratch.difference)
		q.subtract(wanted, q.scratch.difference)
		var factors []float32
		if q.Relative {
			factors = matrix.Grow(nil, q.length)
			for token := range factors {
				row := wanted[token*q.width:][:q.width]
				factors[token] = 1 / (simd.Dot(row, row)/float32(q.width) + 1e-12)
			}
		}
		q.add(s, chunk, x, q.scratch.difference, factors)
	}
	return q.wanted.keep(chunk)
}

// addWithDrift adds the twin's inputs x, and how far they are from the original's.
func (q *quantizer) addWithDrift(chunk int, original, x []float32, sums []*statistics) {
	q.scratch.difference = append(q.scratch.difference[:0], q.asKernelsSee(x, sums[0])...)
	q.subtract(original, q.scratch.difference)
	for _, s := range sums {
		q.add(s, chunk, x, q.scratch.difference, nil)
	}
}

func (q *quantizer) asKernelsSee(x []float32, s *statistics) []float32 {
	if q.RoundInputs {
		q.roundInputs(x, q.types[s.names[0]].BlockSize())
	}
	return x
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
