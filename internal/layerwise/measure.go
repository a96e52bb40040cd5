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
	"github.com/zenlm/zq/internal/simd"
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
	return r.journal.with(r.Shrink, candidates).floats("costs", func() (map[string][]float32, error) {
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
			s := m.newStatistics([]string{name}, m.found[name])
			s.noise, sums = newInputNoise(s.columns), append(sums, s)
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
			s.noise.add(x, s.weights[chunk*m.length:][:m.length])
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

// sample returns some of a matrix's rows, and each column's sum of squares in them.
func (m *measurer) sample(name string) (values, energy []float32, err error) {
	t := m.original.Source.Tensor(name)
	rows, columns, isEnd := min(sampledRows, t.Rows()), t.Columns(), name == model.Embedding || name == model.Output
	values, energy = make([]float32, rows*columns), make([]float32, columns)
	sums := make([]float32, columns)
	for i, row := range t.SampleRows(rows) {
		if isEnd { // the rows of real text matter most
			row = int(m.Chunks[i%len(m.Chunks)][i*37%m.length])
		}
		if err := t.Floats(row, 1, values[i*columns:], nil); err != nil {
			return nil, nil, err
		}
		simd.Add(sums, values[i*columns:])
		simd.AddSquares(energy, values[i*columns:])
	}
	for column := 0; isEnd && column < columns; column++ { // a softmax ignores what all rows share
		energy[column] = max(0, energy[column]-sums[column]*sums[column]/float32(rows))
	}
	return values, energy, nil
}

// estimate rounds some of a matrix's rows to each candidate.
func (m *measurer) estimate(ctx context.Context, s *statistics, chunks int) error {
	name, pool := s.names[0], m.original.Pool()
	sample, energy, err := m.sample(name)
	if err != nil {
		return err
	}
	s.covariance.Mirror(pool)
	types, rows := m.candidates[name], len(sample)/s.columns
	read := func(first, _ int, dst []float32) error { copy(dst, sample[first*s.columns:]); return nil }

	losses, factors, finest := make([]float64, len(types)), map[int]*gptq.Factor{}, -1
	for i, typ := range types {
		if !block.Calibrated(typ) {
			continue
		}
		size := typ.BlockSize()
		if factors[size] == nil {
			factors[size], err = m.factor(s, sharedRuns(types, size), chunks)
		}
		var result gptq.Result
		if err == nil {
			result, err = factors[size].Round(ctx, pool, gptq.Problem{Format: block.Lookup(typ), Rows: rows, Read: read})
		}
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
		losses[i] = result.Loss
		if finest < 0 || block.BitsPerWeight(typ) > block.BitsPerWeight(types[finest]) {
			finest = i
		}
	}
	for i, typ := range types {
		if !block.Calibrated(typ) { // each bit quarters the loss, and going without feedback about doubles it
			losses[i] = 2 * losses[finest] * math.Pow(4, block.BitsPerWeight(types[finest])-block.BitsPerWeight(typ))
		}
		cost := (losses[i] + s.noise.loss(typ.BlockSize(), energy)) / float64(2*rows*chunks*m.length)
		m.costs[name] = append(m.costs[name], float32(cost))
	}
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
