package layerwise

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/gptq"
	"github.com/zenlm/zq/internal/model"
)

const (
	sampledRows   = 128
	measureChunks = 24
)

// Measure estimates the mean KL divergence that each tensor adds at each of its
// candidate types, one of which at least must take feedback.
//
// To second order, an error e in a matrix's output costs ½ (g·e)², where g is the
// loss gradient there. With g equally likely to point anywhere, that is half the
// mean row's loss under the covariance weighted by |g|².
func (r *Run) Measure(ctx context.Context, candidates map[string][]gguf.Type) (map[string][]float32, error) {
	return r.journal.with(r.Damping, candidates).floats("costs", func() (map[string][]float32, error) {
		found, err := r.surveyed(ctx)
		if err != nil {
			return nil, err
		}
		m := &measurer{Run: r, found: found, candidates: candidates, costs: map[string][]float32{}}
		for _, name := range []string{model.Embedding, model.Output} {
			if candidates[name] != nil {
				if err := m.estimate(ctx, r.endStatistics(found, name), len(r.Chunks)); err != nil {
					return nil, err
				}
			}
		}
		return m.costs, m.blocks(ctx)
	})
}

type measurer struct {
	*Run
	found      survey
	candidates map[string][]gguf.Type
	costs      map[string][]float32
}

func (m *measurer) blocks(ctx context.Context) error {
	chunks, layers := m.Chunks[:min(len(m.Chunks), measureChunks)], m.original.Spec.Layers
	states, err := m.embedded(m.original, chunks, m.Memory)
	if err != nil {
		return err
	}
	defer states.close()
	for layer := range layers {
		b, err := m.original.LoadBlock(layer)
		if err != nil {
			return err
		}
		for stage := range engine.Stages {
			if err := m.stage(ctx, b, stage, stage.Tensors(m.original.Source, layer), states, len(chunks)); err != nil {
				return err
			}
		}
		m.Progress.Steps("measuring tensors", int64(layer+1), int64(layers))
	}
	return nil
}

func (m *measurer) stage(ctx context.Context, b *engine.Block, stage engine.Stage, names []string, states *stream, chunks int) error {
	var sums []*statistics
	for _, name := range names {
		if m.candidates[name] != nil {
			sums = append(sums, m.newStatistics([]string{name}, m.found[name]))
		}
	}
	for chunk := range chunks {
		hidden, err := states.get(chunk)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		x := b.Input(stage, hidden)
		for _, s := range sums {
			m.add(s, chunk, x, nil, nil)
		}
		if stage.AddsToStream() {
			b.AddOutput(stage, x, hidden)
			if err := states.keep(chunk); err != nil {
				return err
			}
		}
	}
	for _, s := range sums {
		if err := m.estimate(ctx, s, chunks); err != nil {
			return err
		}
	}
	return nil
}

// estimate rounds some of a matrix's rows to each candidate.
func (m *measurer) estimate(ctx context.Context, s *statistics, chunks int) error {
	name, pool := s.names[0], m.original.Pool()
	t, types := m.original.Source.Tensor(name), m.candidates[name]
	rows := min(sampledRows, t.Rows())
	sample := make([]float32, rows*s.columns)
	for i, row := range t.SampleRows(rows) {
		if name == model.Embedding || name == model.Output { // the rows of real text matter most
			row = int(m.Chunks[i%chunks][i*37%m.length])
		}
		if err := t.Floats(row, 1, sample[i*s.columns:], nil); err != nil {
			return err
		}
	}
	s.covariance.Mirror(pool)

	costs, factors := make([]float32, len(types)), map[int]*gptq.Factor{}
	finest := -1
	for i, typ := range types {
		if !block.Calibrated(typ) {
			continue
		}
		size := typ.BlockSize()
		var err error
		if factors[size] == nil {
			factors[size], err = gptq.NewFactor(pool, s.covariance, s.columns, sharedRuns(types, size), m.Damping)
		}
		var result gptq.Result
		if err == nil {
			result, err = factors[size].Round(ctx, pool, gptq.Problem{Format: block.Lookup(typ), Rows: rows,
				Read: func(first, _ int, dst []float32) error { copy(dst, sample[first*s.columns:]); return nil }})
		}
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
		costs[i] = float32(result.Loss / float64(2*rows*chunks*m.length))
		if finest < 0 || block.BitsPerWeight(typ) > block.BitsPerWeight(types[finest]) {
			finest = i
		}
	}
	for i, typ := range types { // each bit quarters the loss, and going without feedback about doubles it
		if !block.Calibrated(typ) {
			costs[i] = 2 * costs[finest] * float32(math.Pow(4, block.BitsPerWeight(types[finest])-block.BitsPerWeight(typ)))
		}
	}
	m.costs[name] = costs
	return nil
}

// sharedRuns returns runs that suit all the types with one block size, so that one
// factorization serves them.
func sharedRuns(types []gguf.Type, size int) []int {
	var runs []int
	cell := 1
	for _, typ := range types {
		if block.Calibrated(typ) && typ.BlockSize() == size {
			own := block.Lookup(typ).Runs()
			runs, cell = append(runs, own...), max(cell, own[len(own)-1])
		}
	}
	runs = slices.DeleteFunc(runs, func(length int) bool { return length < cell })
	slices.Sort(runs)
	slices.Reverse(runs)
	return slices.Compact(runs)
}
