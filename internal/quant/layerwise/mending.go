package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
)

// Waves is in how many turns a layer's experts mend the residual stream. Each wave makes up for
// what the ones before it left, their own rounding errors included.
const Waves = 4

// mending is the state of experts that add to the residual stream.
type mending struct {
	// missing is what the student's stream lacks after the sublayer, before the site's ExpertScale.
	// So it takes in the errors of tokens that went to other experts.
	missing *stream
	// relative has each chunk's relative weights.
	relative [][]float32
	// The current wave has the experts from first to end.
	first, end int
}

func (s *stack) mendStream(ctx context.Context) (err error) {
	m := &mending{}
	s.mending = m
	m.missing, err = s.newStream(len(s.Chunks), s.spareMemory())
	if err != nil {
		return err
	}
	defer m.missing.close()
	for chunk := range s.Chunks {
		if err := cmp.Or(ctx.Err(), s.findMissing(chunk)); err != nil {
			return err
		}
	}
	s.firstWeight *= float64(quantile(m.relative[0], 0.5))
	count := min(Waves, s.count)
	for wave := range count {
		m.first, m.end = wave*s.count/count, (wave+1)*s.count/count
		err := s.roundGroups(ctx, m.first, m.end)
		if err == nil && m.end < s.count {
			err = s.takeInWave(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// findMissing runs the sublayer in both models. The original's result is kept if no later site needs its input.
func (s *stack) findMissing(chunk int) error {
	wanted, actual, err := s.states(chunk)
	if err != nil {
		return err
	}
	s.wantedIsPast = s.Site == s.sublayer.Sites[len(s.sublayer.Sites)-1]
	if !s.wantedIsPast {
		wanted = slices.Clone(wanted)
	}
	s.original.Complete(s.sublayer, wanted)
	missing := s.mending.missing.fresh(chunk)
	copy(missing, actual)
	s.student.Complete(s.sublayer, missing)
	// A token that is huge in either model counts little, or it would rule its experts' sums.
	relative := s.relativeWeights(wanted)
	for token, weight := range s.relativeWeights(missing) {
		relative[token] = min(relative[token], weight)
	}
	s.mending.relative = append(s.mending.relative, relative)
	s.subtract(wanted, missing)
	simd.Affine(missing, missing, 0, 1/s.ExpertScale)
	if err := s.mending.missing.keep(chunk); err != nil {
		return err
	}
	return s.wanted.keep(chunk)
}

// observeShortfall shares out what each token lacks among its experts in the wave, by the squares of
// their weights. That is the least change to their outputs that would make up for it.
func (s *stack) observeShortfall(chunk int, inputs []engine.Input, groups []*group) error {
	m, routing := s.mending, s.student.Routing()
	missing, err := m.missing.get(chunk)
	if err != nil {
		return err
	}
	totals := make([]float32, s.length)
	for i, expert := range routing.Chosen {
		if int(expert) >= m.first && int(expert) < m.end {
			totals[i/routing.Used] += routing.Weights[i] * routing.Weights[i]
		}
	}
	for i, in := range inputs {
		errors := matmul.Grow(s.scratch.difference, len(in.Tokens)*s.width)
		s.scratch.difference = errors
		for row, token := range in.Tokens {
			share := in.Weights[row] / max(totals[token], 1e-20)
			simd.Affine(errors[row*s.width:][:s.width], missing[int(token)*s.width:], 0, share)
		}
		s.addTo(groups[i], chunk >= s.fitted, in, errors, m.relative[chunk])
	}
	return nil
}

// takeInWave adds to what is missing the change that rounding made in the wave's experts.
func (s *stack) takeInWave(ctx context.Context) error {
	m := s.mending
	var changes []*matmul.Matrix
	for expert := m.first; expert < m.end; expert++ {
		change, err := s.changeIn(expert)
		if err != nil {
			return err
		}
		changes = append(changes, change)
	}
	var lost []float32
	for chunk := range s.Chunks {
		actual, err := s.actual.get(chunk)
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		missing, err := m.missing.get(chunk)
		if err != nil {
			return err
		}
		for i, in := range s.inputs(actual, m.first, m.end) {
			if len(in.Tokens) == 0 {
				continue
			}
			lost = matmul.Grow(lost, len(in.Tokens)*s.width)
			s.Run.original.Multiplier().Multiply(in.X, matmul.Product{Matrix: changes[i], Out: lost})
			for row, token := range in.Tokens {
				own := lost[row*s.width:][:s.width]
				simd.Affine(own, own, 0, in.Weights[row])
				simd.Add(missing[int(token)*s.width:][:s.width], own)
			}
		}
		if err := m.missing.keep(chunk); err != nil {
			return err
		}
	}
	return nil
}

// changeIn returns an expert's original matrix less its rounded one.
func (s *stack) changeIn(expert int) (*matmul.Matrix, error) {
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
	return s.pack16Bit(change, op.Columns)
}
