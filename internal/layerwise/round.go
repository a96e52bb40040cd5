package layerwise

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/dense"
	"github.com/zenlm/zq/internal/gptq"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/transcode"
)

// importanceShare is how much another calibration counts, beside the full covariance of ours.
const importanceShare = 0.05

// round gives the twin the named matrices: with feedback those that sums cover, and
// the rest rounded to nearest.
func (q *quantizer) round(ctx context.Context, names []string, sums []*statistics) error {
	for _, s := range sums {
		s.covariance.Mirror(q.original.Pool())
		if importance := q.Importance[s.names[0]]; importance != nil {
			s.blend(importance, importanceShare)
		}
		var factor *gptq.Factor
		var runs []int
		for _, name := range s.names {
			format := block.Lookup(q.types[name])
			var err error
			if !slices.Equal(runs, format.Runs()) {
				runs = format.Runs()
				factor, err = gptq.NewFactor(q.original.Pool(), s.covariance, s.columns, runs, q.Damping)
			}
			if err == nil {
				err = q.roundWithFeedback(ctx, name, factor, s)
			}
			if err != nil {
				return fmt.Errorf("tensor %q: %w", name, err)
			}
		}
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(s.names, name) })
	}
	for _, name := range names {
		data, err := transcode.Bytes(ctx, transcode.Tensor{Source: q.original.Source.Tensor(name), Type: q.types[name]}, q.original.Pool().Threads(), q.Progress)
		if err != nil {
			return err
		}
		q.twin.Source.Tensor(name).Replace(q.types[name], data)
	}
	return nil
}

func (q *quantizer) roundWithFeedback(ctx context.Context, name string, factor *gptq.Factor, s *statistics) error {
	t, typ := q.original.Source.Tensor(name), q.types[name]
	result, err := factor.Round(ctx, q.original.Pool(), gptq.Problem{
		Format: block.Lookup(typ), Rows: t.Rows(), Shortfall: s.shortfall, Drift: s.drift, Aim: q.Aim,
		Read: func(first, count int, dst []float32) error { return t.Floats(first, count, dst, nil) },
	})
	if err != nil {
		return err
	}
	if result.Clipped {
		transcode.WarnClipped(q.Progress, name, typ)
	}
	q.twin.Source.Tensor(name).Replace(typ, result.Data)
	return nil
}

// embedding quantizes the embedding before any block, so that the blocks can mend
// its error. One that is also the head is rounded for the original's final states.
func (q *quantizer) embedding(ctx context.Context) error {
	names := []string{model.Embedding}
	if !q.tied() || !block.Calibrated(q.types[model.Embedding]) {
		return q.round(ctx, names, nil)
	}
	s, err := q.tiedStatistics(ctx)
	if err != nil {
		return err
	}
	return q.round(ctx, names, []*statistics{s})
}

// head quantizes an output matrix of its own, after the last block.
func (q *quantizer) head(ctx context.Context) error {
	names := []string{model.Output}
	if !block.Calibrated(q.types[model.Output]) {
		return q.round(ctx, names, nil)
	}
	weights, err := q.tokenWeights(ctx, names)
	if err != nil {
		return err
	}
	s := q.newStatistics(names, weights)
	s.drift = dense.New(s.columns, s.columns)
	for chunk := range q.Chunks {
		wanted, err := q.wanted.get(chunk)
		if err != nil {
			return err
		}
		actual, err := q.actual.get(chunk)
		if err != nil {
			return err
		}
		q.addWithDrift(chunk, q.original.HeadInput(wanted), q.twin.HeadInput(actual), []*statistics{s})
	}
	return q.round(ctx, names, []*statistics{s})
}
