package layerwise

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/gptq"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/transcode"
)

const (
	// importanceShare is how much another calibration counts, beside the full covariance of ours.
	importanceShare = 0.05
	medianDamping   = 0.1
)

// round gives the twin the named matrices: with feedback those that s, which may be
// nil, covers, and the rest rounded to nearest.
func (q *quantizer) round(ctx context.Context, names []string, s *statistics) error {
	if s != nil {
		s.covariance.Mirror(q.original.Pool())
		if importance := q.Importance[s.names[0]]; importance != nil {
			s.blend(importance, importanceShare)
		}
	}
	var factor *gptq.Factor
	var runs []int // that factor is for
	for _, name := range names {
		t := transcode.Tensor{Source: q.original.Source.Tensor(name), Type: q.types[name]}
		if s == nil || !slices.Contains(s.names, name) {
			data, err := transcode.Bytes(ctx, t, q.original.Pool().Threads(), q.Progress)
			if err != nil {
				return err
			}
			q.twin.Source.Tensor(name).Replace(t.Type, data)
			continue
		}
		var err error
		if own := block.Lookup(t.Type).Runs(); !slices.Equal(runs, own) {
			runs = own
			factor, err = q.factor(s, runs, len(q.Chunks))
		}
		if err == nil {
			err = q.roundWithFeedback(ctx, name, factor, s)
		}
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	return nil
}

// factor damps a covariance as befits the given number of chunks, and factors it.
func (r *Run) factor(s *statistics, runs []int, chunks int) (*gptq.Factor, error) {
	damping := gptq.Damping{Median: medianDamping, Own: r.Shrink * float32(s.columns) / float32(chunks*r.length)}
	return gptq.NewFactor(r.original.Pool(), s.covariance, s.columns, runs, damping)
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
	return q.round(ctx, names, s)
}

// head quantizes an output matrix of its own, after the last block.
func (q *quantizer) head(ctx context.Context) error {
	names := []string{model.Output}
	s, err := q.stageStatistics(ctx, false, names)
	if err != nil {
		return err
	}
	for chunk := 0; s != nil && chunk < len(q.Chunks); chunk++ {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		q.addWithDrift(s, chunk, q.original.HeadInput(wanted), q.twin.HeadInput(actual))
	}
	return q.round(ctx, names, s)
}
