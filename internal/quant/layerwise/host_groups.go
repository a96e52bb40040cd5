package layerwise

import (
	"cmp"
	"context"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
)

// This file has the passes on the host for experts and heads.

// inputs returns those of some of the student's groups.
func (s *stack) inputs(hidden []float32, first, end int) []engine.Input {
	return s.student.Inputs(s.Site, hidden, first, end, nil)
}

func (hostPasses) startGroups(ctx context.Context, s *stack) (err error) {
	s.prior, err = s.Run.prior(ctx, s.Site, s.names, s.student, s.actual, s.fitted)
	if err != nil {
		return err
	}
	hidden, err := s.actual.get(0)
	if err != nil {
		return err
	}
	s.limit = inputLimit(s.inputs(hidden, 0, s.count), s.op().Columns)
	return nil
}

func (hostPasses) observeGroups(ctx context.Context, s *stack, first int, groups []*group) error {
	for chunk := range s.Chunks {
		if err := cmp.Or(ctx.Err(), s.observeChunk(chunk, first, groups)); err != nil {
			return err
		}
		s.step(float64(len(groups)) / float64(s.count))
	}
	return nil
}

// observeChunk adds a chunk to the sums of the groups from first on.
func (s *stack) observeChunk(chunk, first int, groups []*group) error {
	tokens := s.routes.tokensOf(chunk, first, first+len(groups))
	actual, err := s.actual.gather(chunk, tokens)
	if err != nil {
		return err
	}
	inputs := s.inputs(actual, first, first+len(groups))
	s.routes.learn(chunk, s.student.Routing().Chosen)
	if s.mending != nil {
		return s.observeShortfall(chunk, tokens, inputs, groups)
	}
	wanted, err := s.wanted.gather(chunk, tokens)
	if err != nil {
		return err
	}
	for i, original := range s.original.Inputs(s.Site, wanted, first, first+len(groups), s.student) {
		drift := s.difference(s.scratch.difference, original.X, inputs[i].X)
		s.scratch.difference = drift
		s.addTo(groups[i], chunk >= s.fitted, inChunk(inputs[i], tokens), drift, nil)
	}
	return nil
}

func (hostPasses) startMending(ctx context.Context, s *stack) (err error) {
	s.mending.missing, err = s.newStream(len(s.Chunks), s.spareMemory())
	if err != nil {
		return err
	}
	for chunk := range s.Chunks {
		if err := cmp.Or(ctx.Err(), s.findMissing(chunk)); err != nil {
			return err
		}
	}
	return nil
}

// findMissing runs the sublayer in both models.
func (s *stack) findMissing(chunk int) error {
	wanted, actual, err := s.states(chunk)
	if err != nil {
		return err
	}
	if !s.wantedIsPast {
		wanted = slices.Clone(wanted)
	}
	s.original.Complete(s.sublayer, wanted)
	missing := s.duplicate(s.mending.missing.fresh(chunk), actual)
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
func (s *stack) observeShortfall(chunk int, tokens []int32, inputs []engine.Input, groups []*group) error {
	m, routing := s.mending, s.student.Routing()
	missing, err := m.missing.gather(chunk, tokens)
	if err != nil {
		return err
	}
	totals := make([]float32, s.length)
	for i, expert := range routing.Chosen {
		if m.inWave(expert) {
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
		s.addTo(groups[i], chunk >= s.fitted, inChunk(in, tokens), errors, m.relative[chunk])
	}
	return nil
}

// takeInWave takes as many experts at a time as the memory has room for. The sums keep their order.
func (hostPasses) takeInWave(ctx context.Context, s *stack) error {
	together := int(max(1, min(int64(s.count), s.Memory/(2*int64(s.op().Rows*s.op().Columns)))))
	for first := s.mending.first; first < s.mending.end; first += together {
		runtime.GC() // the last sums or changes
		if err := s.takeIn(ctx, first, min(first+together, s.mending.end)); err != nil {
			return err
		}
	}
	return nil
}

func (s *stack) takeIn(ctx context.Context, first, end int) error {
	m := s.mending
	var changes []*matmul.Matrix
	for expert := first; expert < end; expert++ {
		values, err := s.changeIn(expert)
		if err != nil {
			return err
		}
		change, err := s.pack16Bit(values, s.op().Columns)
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
		for i, in := range s.inputs(actual, first, end) {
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
