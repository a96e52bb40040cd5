package engine

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// keepsDeltas reports whether a fine-tune's matrices can be multiplied apart from its base's.
// Otherwise the model runs on their sums.
func (n *Native) keepsDeltas() bool {
	hasStacks := func(b *graph.Block) bool {
		return slices.ContainsFunc(b.Nodes, func(n *graph.Node) bool {
			op, ok := n.Op.(graph.Linear)
			return ok && op.Groups() > 0
		})
	}
	return n.Spec.Pooling == arch.NoPooling && !slices.ContainsFunc(n.Spec.Graph.Layers, hasStacks)
}

// Variant loads a view from source.Model.Vary, whose sessions m.Advance then takes beside its own. It must
// come before m's first session, so that they share the base's matrices. It needs no Close.
func (m *Model) Variant(ctx context.Context, view *source.Model) (*Model, error) {
	if err := m.NeedsOwn("sharing a base"); err != nil {
		return nil, err
	}
	if m.Drafts() {
		return nil, errors.New("a fine-tune cannot share a base that drafts with its MTP head: leave out --draft")
	}
	spec, err := Check(view)
	if err != nil {
		return nil, err
	}
	base, alike := m.Native(), *spec
	alike.Vocabulary, alike.Context, alike.Graph = m.Spec.Vocabulary, m.Spec.Context, m.Spec.Graph
	if !base.keepsDeltas() || !reflect.DeepEqual(&alike, m.Spec) {
		return nil, errors.New("only a dense language model with its base's settings can share the base: " +
			`write it out with "zq convert", and serve that`)
	}
	if base.shared == nil {
		base.shared = weights.Shared{}
	}
	m.wholeBlocks = false
	v := base.fork(view)
	v.Spec, v.shared, v.residence = spec, base.shared, base.residentLoader(nil).Residence
	if err := v.loadEnds(); err != nil {
		return nil, err
	}
	if _, err := v.NewSession(ctx); err != nil {
		return nil, err
	}
	return v.Model, v.loadHead()
}
