package layerwise

import (
	"context"
)

// Waves is in how many turns a layer's experts mend the residual stream. Each wave makes up for
// what the ones before it left, their own rounding errors included.
const Waves = 4

// mending is the state of experts that add to the residual stream.
type mending struct {
	// missing is what the student's stream lacks after the sublayer, before the site's ExpertScale.
	// So it takes in the errors of tokens that went to other experts. It is nil if a GPU keeps that.
	missing *stream
	// relative has each chunk's relative weights.
	relative [][]float32
	// The current wave has the experts from first to end.
	first, end int
}

func (m *mending) inWave(expert int32) bool { return int(expert) >= m.first && int(expert) < m.end }

func (s *stack) mendStream(ctx context.Context) error {
	m := &mending{}
	s.mending = m
	defer func() { m.missing.close() }()
	// The original's result is kept if no later site needs its input.
	s.wantedIsPast = s.Site == s.sublayer.Sites[len(s.sublayer.Sites)-1]
	if err := s.passes.startMending(ctx, s); err != nil {
		return err
	}
	s.firstWeight *= float64(quantile(m.relative[0], 0.5))
	count := min(Waves, s.count)
	for wave := range count {
		m.first, m.end = wave*s.count/count, (wave+1)*s.count/count
		err := s.roundGroups(ctx, m.first, m.end)
		if err == nil && m.end < s.count {
			err = s.passes.takeInWave(ctx, s)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// changeIn returns an expert's original matrix less its rounded one.
func (s *stack) changeIn(expert int) ([]float32, error) {
	name, op := s.names[0], s.op()
	t, size := s.Run.original.Source.Tensor(name), s.types[name].RowBytes(op.Rows*op.Columns)
	if base := s.Bases[name]; base != nil {
		t = t.Less(base)
	}
	original, err := s.readRows(t, expert*op.Rows, span(0, op.Rows))
	if err != nil {
		return nil, err
	}
	change, err := s.decode(s.types[name], s.rounded[name][expert*size:][:size], op.Columns)
	if err != nil {
		return nil, err
	}
	s.subtract(original, change)
	return change, nil
}
