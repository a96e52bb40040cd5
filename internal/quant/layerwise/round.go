package layerwise

import (
	"context"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/modelfile/write"
)

// round gives the student the named matrices: with feedback those that s, which may be
// nil, covers, and the rest rounded to nearest.
func (q *quantizer) round(ctx context.Context, names []string, s *statistics) error {
	rounded := map[string][]byte{}
	if s != nil {
		if err := q.roundGroup(ctx, s, 0, settings{}, rounded); err != nil {
			return err
		}
	}
	return q.replace(ctx, names, rounded)
}

// replace gives the student the named tensors. Those that are not rounded yet go to nearest.
func (q *quantizer) replace(ctx context.Context, names []string, rounded map[string][]byte) (err error) {
	for _, name := range names {
		t, data := write.Tensor{Source: q.original.Source.Tensor(name), Type: q.types[name]}, rounded[name]
		if base := q.Bases[name]; base != nil {
			t.Source = t.Source.Less(base)
		}
		if data == nil {
			data, err = write.Bytes(ctx, t, q.original.Pool().Threads(), q.Progress)
			if err != nil {
				return err
			}
		}
		q.set(name, data)
	}
	return nil
}

// set gives the student one tensor's bytes, or those of its difference.
func (q *quantizer) set(name string, data []byte) {
	if t, base := q.quantized.Tensor(name), q.Bases[name]; base != nil {
		t.Type = gguf.F32
		t.Compose(base, nil, q.types[name], data)
	} else {
		t.Replace(q.types[name], data)
	}
}

// embedding quantizes the embedding before any block, so that the blocks can mend
// its error. One that is also the head is rounded for the original's final states.
func (q *quantizer) embedding(ctx context.Context) error {
	names := []string{arch.Embedding}
	if !q.tied() || !quantblock.Calibrated(q.types[arch.Embedding]) {
		return q.round(ctx, names, nil)
	}
	s, err := q.tiedStatistics(ctx)
	if err != nil {
		return err
	}
	q.finish(s, 0)
	return q.round(ctx, names, s)
}

// head quantizes an output matrix of its own, after the last block.
func (q *quantizer) head(ctx context.Context) error {
	names := []string{arch.Output}
	s := q.siteStatistics(false, names)
	if s == nil {
		return q.round(ctx, names, nil)
	}
	for chunk := range q.Chunks {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		q.addWithDrift(s, chunk, q.reference.HeadInput(wanted), q.student.HeadInput(actual))
	}
	q.finish(s, 0)
	return q.round(ctx, names, s)
}
