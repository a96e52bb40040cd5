package layerwise

import (
	"cmp"
	"context"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
)

// Measure estimates the mean KL divergence that each tensor adds at each of its candidate
// types, or for a model that embeds or ranks what it adds to the loss of engine.Backward.
// It rounds some rows for the covariance of some chunks, and tries
// them on others, whose gradients are in the sensitivities.
func (r *Run) Measure(ctx context.Context, candidates map[string][]gguf.Type) (map[string][]float32, error) {
	j := r.shared.with(r.Gradients, candidates)
	return j.floats("costs-"+j.identity[:8], func() (map[string][]float32, error) {
		found, err := r.loadSensitivities(ctx)
		if err != nil {
			return nil, err
		}
		tried, fitted := r.split()
		m := &measurer{
			Run: r, found: found, candidates: candidates, costs: map[string][]float32{},
			summed: len(fitted), tried: len(tried),
		}
		m.states, err = r.embedded(ctx, r.reference, slices.Concat(fitted, tried), r.Memory)
		if err != nil {
			return nil, err
		}
		defer m.states.close()
		layers := r.original.Spec.Layers
		for layer := range layers {
			if err := r.explain(m.block(ctx, layer)); err != nil {
				return nil, err
			}
			r.Progress.Steps("measuring tensors", int64(layer+1), int64(layers))
		}
		return m.costs, r.explain(m.ends(ctx))
	})
}

// Measurable returns the tensors whose costs Measure can tell. An MTP head, for one, has no part in the logits.
func Measurable(spec *arch.Spec) map[string]bool {
	names := map[string]bool{arch.Embedding: true, arch.Output: true}
	for _, block := range spec.Graph.Layers {
		for _, site := range block.Sites() {
			for _, name := range site.Tensors() {
				names[name] = true
			}
		}
	}
	return names
}

type measurer struct {
	*Run
	found         sensitivities
	candidates    map[string][]gguf.Type
	costs         map[string][]float32
	states        *stream // the chunks that are summed, and then those that are tried
	summed, tried int
}

// each visits the states of count chunks, and keeps what visit makes of them.
func (m *measurer) each(ctx context.Context, first, count int, visit func(index int, hidden []float32)) error {
	for index := range count {
		hidden, err := m.states.get(first + index)
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			return err
		}
		visit(index, hidden)
		if err := m.states.keep(first + index); err != nil {
			return err
		}
	}
	return nil
}

func (m *measurer) block(ctx context.Context, layer int) error {
	b, err := m.reference.LoadBlock(layer)
	if err != nil {
		return err
	}
	for _, sublayer := range b.Sublayers {
		for _, site := range sublayer.Sites {
			measure := m.site
			if site.Groups() > 0 {
				measure = m.groupedSite
			}
			if err := measure(ctx, b, site); err != nil {
				return err
			}
		}
		if !sublayer.AddsLastSite() {
			err := m.each(ctx, 0, m.summed+m.tried, func(_ int, hidden []float32) { b.Complete(sublayer, hidden) })
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *measurer) site(ctx context.Context, b *engine.Block, site *graph.Site) error {
	pass := func(hidden []float32) (x, weights []float32) {
		x = b.Input(site, hidden)
		if site.StreamScale != 0 {
			b.AddOutput(site, x, hidden)
			weights = m.relativeWeights(hidden)
		}
		return x, weights
	}
	s := m.newStatistics(site.Tensors())
	if err := m.each(ctx, 0, m.summed, func(_ int, hidden []float32) {
		x, weights := pass(hidden)
		m.add(s, x, nil, weights)
	}); err != nil {
		return err
	}
	if err := m.finishSite(ctx, s, feedsSinkToken(b.Graph, site)); err != nil {
		return err
	}
	probes, err := m.probes(ctx, s, m.chooseRows)
	if err != nil {
		return err
	}
	return m.try(ctx, probes, func(hidden []float32) []float32 {
		x, _ := pass(hidden)
		return x
	})
}

// try runs the probes on the tried chunks, and records their costs.
func (m *measurer) try(ctx context.Context, probes []*probe, input func(hidden []float32) []float32) error {
	err := m.each(ctx, m.summed, m.tried, func(index int, hidden []float32) {
		x := input(hidden)
		for _, p := range probes {
			p.try(m.original.Multiplier(), x, p.gradients[index*m.length:][:m.length])
		}
	})
	for _, p := range probes {
		for _, c := range p.candidates {
			m.costs[p.name] = append(m.costs[p.name], float32(c.loss/float64(2*m.tried*m.length)))
		}
	}
	return err
}

// ends measures the head, and an embedding that is not the head.
func (m *measurer) ends(ctx context.Context) error {
	if !m.tied() && m.candidates[arch.Embedding] != nil {
		probes, err := m.newProbes(ctx, []string{arch.Embedding}, nil, m.chooseRows)
		if err != nil {
			return err
		}
		probes[0].gradients = make([]float32, m.tried*m.length)
		if err := m.try(ctx, probes, m.reference.HeadInput); err != nil {
			return err
		}
	}
	if m.original.HeadName() == "" {
		return nil
	}
	s := m.newStatistics([]string{m.original.HeadName()})
	addHeadInput := func(_ int, hidden []float32) { m.add(s, m.reference.HeadInput(hidden), nil, nil) }
	if err := m.each(ctx, 0, m.summed, addHeadInput); err != nil {
		return err
	}
	if spread := simd.Sum(m.found[headWeights]); m.tied() && spread > 0 {
		m.found.addLookups(s, float32(s.tokens)/spread)
	}
	m.finish(s, 0)
	probes, err := m.probes(ctx, s, m.chooseRows)
	if err != nil {
		return err
	}
	return m.try(ctx, probes, m.reference.HeadInput)
}
