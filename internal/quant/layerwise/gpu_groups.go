package layerwise

import (
	"context"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
)

// This file has the passes on a GPU for experts and heads.

// saveChoices keeps the experts that a chunk's tokens have just been sent to.
func (p *gpuPasses) saveChoices(chunk int) {
	size := p.length * p.original.Spec.Experts.Used * gpu.PairFloats
	all := p.queue.Grow(&p.choices, len(p.Chunks)*size)
	p.queue.SavePairs(all.Plus(chunk*size), p.studentParts.Routing(), p.length)
}

func (p *gpuPasses) loadChoices(ctx context.Context) error {
	p.chosen = make([]gpu.Pair, p.tokens()*p.original.Spec.Experts.Used)
	gpu.Download(p.queue, p.chosen, p.choices.Memory)
	return p.finished(ctx)
}

// shareOut sets p.picks, once p.x has the site's inputs.
func (p *gpuPasses) shareOut(ctx context.Context, s *stack) error {
	p.picks = make([][]pick, s.count)
	if !s.Input.Routed {
		for row := range p.tokens() * s.count {
			own := pick{token: row / s.count, row: row, errorRow: row, share: 1, scale: 1} // heads have no sink
			p.picks[row%s.count] = append(p.picks[row%s.count], own)
		}
		return nil
	}
	if err := p.loadChoices(ctx); err != nil {
		return err
	}
	used, slots := len(p.chosen)/p.tokens(), p.inputRows(s.original.Graph, s.Site)
	for i, choice := range p.chosen {
		token := i / used
		own := pick{token: token, row: token, errorRow: token, share: 1, scale: choice.Weight, weight: choice.Weight}
		if !s.ReadsDispatch() {
			own.row = token/p.length*slots + int(choice.Slot)
		}
		p.picks[choice.Expert] = append(p.picks[choice.Expert], own)
	}
	return nil
}

func (p *gpuPasses) startGroups(ctx context.Context, s *stack) error {
	p.takeInputs(ctx, s.siteWork)
	p.takeDrift(ctx, s.siteWork)
	if err := p.shareOut(ctx, s); err != nil {
		return err
	}
	if s.ReadsDispatch() {
		s.prior = p.newStatistics(s.names)
		p.sum(s.prior, p.everyToken()[:p.fitted*p.length])
	}
	columns := s.op().Columns
	rows := p.tokens() * s.Input.Width / columns
	inputs, errors := p.queue.Squares(p.x, rows, columns), p.queue.Squares(p.errors, rows, columns)
	var norms []float32
	for _, own := range slices.Concat(p.picks...) {
		if own.token < p.length {
			norms = append(norms, root(inputs[own.row]))
		}
	}
	limit := limitOf(norms)
	for _, picks := range p.picks {
		for i, own := range picks {
			if size := root(max(inputs[own.row], errors[own.row])); size > limit {
				picks[i].scale *= limit / size
			}
		}
	}
	return p.finished(ctx)
}

func root(x float32) float32 { return float32(math.Sqrt(float64(x))) }

// startMending leaves what is missing in p.errors.
func (p *gpuPasses) startMending(ctx context.Context, s *stack) error {
	wanted := p.wantedRows
	if !p.wantedIsPast {
		wanted = p.x
		p.queue.Gather(wanted, p.all(p.wantedRows))
	}
	p.pass(ctx, p.originalParts, s.sublayer, wanted)
	p.queue.Gather(p.errors, p.all(p.actualRows))
	p.pass(ctx, p.studentParts, s.sublayer, p.errors)
	relative := p.relativeTo(wanted)
	for token, weight := range p.relativeTo(p.errors) {
		relative[token] = min(relative[token], weight)
	}
	s.mending.relative = slices.Collect(slices.Chunk(relative, p.length))
	p.queue.Gather(p.errors, p.all(p.errors).Times(-1/s.ExpertScale))
	p.queue.Add(p.errors, gpu.Memory{}, p.all(wanted).Times(1/s.ExpertScale))

	p.takeInputs(ctx, s.siteWork)
	if err := p.shareOut(ctx, s); err != nil {
		return err
	}
	for _, picks := range p.picks {
		for i, own := range picks {
			picks[i].scale *= root(relative[own.token])
		}
	}
	return nil
}

func (p *gpuPasses) observeGroups(ctx context.Context, s *stack, first int, groups []*group) error {
	for i, g := range groups {
		picks := p.picks[first+i]
		if s.mending != nil {
			p.shareShortfall(s.mending, picks)
		}
		p.sum(g.statistics, picks)
		p.step(float64(len(p.Chunks)) / float64(s.count))
	}
	return p.finished(ctx)
}

// shareShortfall is as in stack.observeShortfall.
func (p *gpuPasses) shareShortfall(m *mending, picks []pick) {
	used := len(p.chosen) / p.tokens()
	for i, own := range picks {
		var total float32
		for _, choice := range p.chosen[own.token*used:][:used] {
			if m.inWave(choice.Expert) {
				total += choice.Weight * choice.Weight
			}
		}
		picks[i].share = own.weight / max(total, 1e-20)
	}
}

func (p *gpuPasses) takeInWave(ctx context.Context, s *stack) error {
	columns := s.op().Columns
	var inputs, lost gpu.Buffer
	for expert := s.mending.first; expert < s.mending.end; expert++ {
		values, err := s.changeIn(expert)
		if err != nil {
			return err
		}
		change, err := p.pack(gguf.F32, simd.AsBytes(values), columns)
		if err != nil {
			return err
		}
		p.queue.Take(change)
		picks := slices.Clone(p.picks[expert])
		for i, own := range picks {
			picks[i].scale = own.weight
		}
		x, errors := p.selections(picks, columns, p.width)
		for first := 0; first < len(picks); first += summedRows {
			part := x.Part(first, min(len(picks), first+summedRows))
			in := gpu.Rows{Memory: p.queue.Grow(&inputs, part.Count*columns), Stride: columns}
			out := gpu.Rows{Memory: p.queue.Grow(&lost, part.Count*p.width), Stride: p.width}
			p.queue.Gather(in.Memory, part)
			p.queue.Multiply(gpu.Input{Rows: in, Tokens: part.Count}, gpu.Output{Weights: gpu.Of(change), Rows: out})
			p.queue.Add(p.errors, errors.Picks.Plus(first), gpu.All(out.Memory, part.Count, p.width))
		}
	}
	return p.finished(ctx)
}
