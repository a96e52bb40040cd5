package layerwise

import (
	"context"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
)

// probedGroups of a tensor's experts or heads stand for them all.
const probedGroups = 4

// groupedSite is site for experts or heads. The probes give the mean squared error of an
// output under the gradients' weights, and a tensor's cost is that times all its gradient.
func (m *measurer) groupedSite(ctx context.Context, b *engine.Block, site *graph.Site) error {
	names := site.Tensors()
	t := m.original.Source.Tensor(names[0])
	inputs := func(hidden []float32) []engine.Input { return b.Inputs(site, hidden, 0, t.Rows()/t.Shape[1], nil) }
	prior, err := m.prior(ctx, site, names, b, m.states, m.fitted)
	if err != nil {
		return err
	}
	var chosen []int
	var limit float32
	err = m.each(ctx, m.fitted, 1, func(_ int, hidden []float32) {
		all := inputs(hidden)
		chosen, limit = typicalGroups(all), inputLimit(all, t.Columns())
	})
	if err != nil {
		return err
	}
	groups := make([]*group, len(chosen))
	for i := range groups {
		groups[i] = m.newGroup(names, limit, false)
	}
	if err := m.each(ctx, 0, m.fitted, func(_ int, hidden []float32) {
		all := inputs(hidden)
		for i, g := range groups {
			m.addTo(g, all[chosen[i]], nil)
		}
	}); err != nil {
		return err
	}
	probes := make([][]*probe, len(groups))
	for i, g := range groups {
		m.finishGroup(g, prior)
		probes[i], err = m.probes(ctx, g.statistics, func(p *probe) ([]int, error) {
			return evenRows(p, chosen[i], t.Shape[1]), nil
		})
		if err != nil {
			return err
		}
	}
	tried := map[string]float64{} // the gradient that the probes met
	err = m.each(ctx, m.fitted, m.tried, func(index int, hidden []float32) {
		all := inputs(hidden)
		for i, own := range probes {
			for _, p := range own {
				weights := rowGradients(all[chosen[i]], m.found[p.name][index*m.length:][:m.length])
				p.try(m.original.Multiplier(), all[chosen[i]].X, weights)
				tried[p.name] += float64(simd.Sum(weights))
			}
		}
	})
	for _, p := range slices.Concat(probes...) {
		m.costs[p.name] = append(m.costs[p.name], make([]float32, len(p.candidates)-len(m.costs[p.name]))...)
		scale := float64(simd.Sum(m.found[p.name])) / max(tried[p.name], 1e-300) / float64(2*m.tried*m.length)
		for j, c := range p.candidates {
			m.costs[p.name][j] += float32(c.loss * scale)
		}
	}
	return err
}

// typicalGroups draws groups as often as tokens go to them.
func typicalGroups(inputs []engine.Input) (chosen []int) {
	total, passed := 0, 0
	for _, in := range inputs {
		total += len(in.X)
	}
	for _, in := range inputs {
		for passed += len(in.X); len(chosen) < probedGroups && 2*probedGroups*passed > (2*len(chosen)+1)*total; {
			chosen = append(chosen, in.Group)
		}
	}
	return slices.Compact(chosen)
}

func evenRows(p *probe, group, height int) (rows []int) {
	for i := range probeRows {
		rows = append(rows, group*height+i*height/probeRows)
	}
	p.first = slices.Repeat([]float32{1.0 / probeRows}, probeRows)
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
