package layerwise

import (
	"context"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
)

const (
	// groupDraws is how many times a tensor's experts or heads are drawn, each as often as it is likely to cost.
	// So one that makes that share of the cost is always probed.
	groupDraws = 16
	// drawChunks tell how much each is likely to cost.
	drawChunks = 2
)

// drawn is a group that is probed, and the number of groups that it stands for.
type drawn struct {
	*group
	index     int
	standsFor float64
	probes    []*probe
}

// groupedSite is site for experts or heads. The probes give the mean squared error of an
// output under the gradients' weights, and a tensor's cost is that times all its gradient.
func (m *measurer) groupedSite(ctx context.Context, b *engine.Block, site *graph.Site) error {
	names, op := site.Tensors(), site.Linears[0].Op.(graph.Linear)
	inputs := func(hidden []float32) []engine.Input { return b.Inputs(site, hidden, 0, op.Groups(), nil) }
	prior, err := m.prior(ctx, site, names, b, m.states, m.summed)
	if err != nil {
		return err
	}
	firstWeight, err := m.firstTokenRatio(ctx, names)
	if err != nil {
		return err
	}
	groups, err := m.drawGroups(ctx, names, inputs)
	if err != nil {
		return err
	}
	err = m.each(ctx, 0, m.summed, func(_ int, hidden []float32) {
		all := inputs(hidden)
		for _, g := range groups {
			m.addTo(g.group, false, all[g.index], nil, nil)
		}
	})
	if err != nil {
		return err
	}
	for _, g := range groups {
		m.finishGroup(g.group, prior, firstWeight)
		g.probes, err = m.probes(ctx, g.statistics, func(p *probe) ([]int, error) {
			return evenRows(p, g.index, m.heightOf(m.original.Source.Tensor(p.name))), nil
		})
		if err != nil {
			return err
		}
		g.group = nil
	}
	return m.tryGroups(ctx, groups, inputs)
}

// drawGroups is systematic sampling by the squared gradient times the squared input.
func (m *measurer) drawGroups(
	ctx context.Context, names []string, inputs func(hidden []float32) []engine.Input,
) ([]*drawn, error) {
	var masses []float64
	var total float64
	var limit float32
	columns := m.original.Source.Tensor(names[0]).Columns()
	err := m.each(ctx, m.summed, min(drawChunks, m.tried), func(index int, hidden []float32) {
		all := inputs(hidden)
		if index == 0 {
			masses, limit = make([]float64, len(all)), inputLimit(all, columns)
		}
		for i, in := range all {
			for row, gradient := range rowGradients(in, m.found[names[0]][index*m.length:][:m.length]) {
				x := in.X[row*columns:][:columns]
				mass := float64(gradient) * float64(simd.Dot(x, x))
				masses[i], total = masses[i]+mass, total+mass
			}
		}
	})
	var groups []*drawn
	passed := 0.5
	for i, mass := range masses {
		// A tenth of the draws go to all alike, since a few chunks miss some.
		expected := groupDraws * (0.9*mass/max(total, 1e-300) + 0.1/float64(len(masses)))
		draws := int(passed+expected) - int(passed)
		passed += expected
		if draws > 0 {
			groups = append(groups, &drawn{group: m.newGroup(names, limit), index: i, standsFor: max(1, 1/expected)})
		}
	}
	return groups, err
}

// tryGroups runs the probes on the tried chunks, and records their costs.
func (m *measurer) tryGroups(ctx context.Context, groups []*drawn, inputs func([]float32) []engine.Input) error {
	met := map[string]float64{} // the gradient that the probes stand for
	err := m.each(ctx, m.summed, m.tried, func(index int, hidden []float32) {
		all := inputs(hidden)
		for _, g := range groups {
			for _, p := range g.probes {
				weights := rowGradients(all[g.index], m.found[p.name][index*m.length:][:m.length])
				p.try(m.original.Multiplier(), all[g.index].X, weights)
				met[p.name] += g.standsFor * float64(simd.Sum(weights))
			}
		}
	})
	for _, g := range groups {
		for _, p := range g.probes {
			if m.costs[p.name] == nil {
				m.costs[p.name] = make([]float32, len(p.candidates))
			}
			scale := float64(simd.Sum(m.found[p.name])) / max(met[p.name], 1e-300) / float64(2*m.tried*m.length)
			for j, c := range p.candidates {
				m.costs[p.name][j] += float32(c.loss * g.standsFor * scale)
			}
		}
	}
	return err
}

func evenRows(p *probe, group, height int) (rows []int) {
	for i := range GroupProbeRows {
		rows = append(rows, group*height+i*height/GroupProbeRows)
	}
	p.first = slices.Repeat([]float32{1.0 / GroupProbeRows}, GroupProbeRows)
	p.other = p.first
	return rows
}

// rowGradients returns a weight for each row of a group's input, given each token's.
func rowGradients(in engine.Input, tokens []float32) []float32 {
	if in.Weights == nil && len(in.X) > 0 {
		return tokens
	}
	weights := make([]float32, len(in.Tokens))
	for row, token := range in.Tokens {
		weights[row] = tokens[token] * in.Weights[row] * in.Weights[row]
	}
	return weights
}
