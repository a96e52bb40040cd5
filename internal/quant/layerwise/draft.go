package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/internal/engine"
)

// draft quantizes an MTP head. It takes over the streams, which must be past the last block.
func (q *quantizer) draft(ctx context.Context) error {
	head, layer := q.original.Spec.Graph.Draft, q.original.Spec.Layers
	joining := head.Join.Sites()[0].Tensors()
	err := q.part("draft-join", joining, func() error { return q.join(ctx, joining) }, nil)
	if err != nil {
		return err
	}
	return q.part("draft-layer", q.tensorsOf(head.Layer), func() error {
		for chunk := range q.Chunks {
			err := cmp.Or(ctx.Err(), q.enterDraft(q.reference, q.wanted, chunk))
			if err == nil {
				err = q.enterDraft(q.student, q.actual, chunk)
			}
			if err != nil {
				return err
			}
		}
		return q.block(ctx, layer, true)
	}, nil)
}

// join rounds the matrix that joins a token's embedding to the last one's final state.
func (q *quantizer) join(ctx context.Context, names []string) error {
	s := q.siteStatistics(false, names)
	if s == nil {
		return q.round(ctx, names, nil)
	}
	for chunk := range q.Chunks {
		var inputs [][]float32
		keep := func(_ []string, seen []engine.Input) { inputs = append(inputs, slices.Clone(seen[0].X)) }
		_, err := q.draftStream(q.reference, q.wanted, chunk, keep)
		if err == nil {
			_, err = q.draftStream(q.student, q.actual, chunk, keep)
		}
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		q.addWithDrift(s, chunk, inputs[0], inputs[1])
	}
	q.finish(s, 0)
	return q.round(ctx, names, s)
}

func (q *quantizer) draftStream(m *engine.Native, s *stream, chunk int, observe engine.Observer) ([]float32, error) {
	hidden, err := s.get(chunk)
	if err != nil {
		return nil, err
	}
	streams, err := m.DraftStreams(q.Chunks[chunk:chunk+1], [][]float32{slices.Clone(m.HeadInput(hidden))}, observe)
	if err != nil {
		return nil, err
	}
	return streams[0], nil
}

// enterDraft replaces a chunk's stream with that before the head's layer.
func (q *quantizer) enterDraft(m *engine.Native, s *stream, chunk int) error {
	joined, err := q.draftStream(m, s, chunk, nil)
	if err != nil {
		return err
	}
	copy(s.fresh(chunk), joined)
	return s.keep(chunk)
}
