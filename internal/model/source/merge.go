package source

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/job"
)

// The keys that mark a file whose weights are not in the original's basis. Whatever
// lays an adapter or a control vector over a model must refuse one that has them.
const (
	TransformVersionKey = "zq.transform.version"
	TransformKindKey    = "zq.transform.kind"
)

// queryScaleKey has the factor, if any, that conversion put into the norms of queries. An adapter's own
// copy of such a norm needs it too.
const queryScaleKey = "zq.conversion.query_scale"

func (m *Model) checkBasis() error {
	if _, folded := m.Meta.Get(TransformVersionKey); folded {
		return fmt.Errorf(`%s has folded scales, so no adapter for the original fits it: merge the adapter first, `+
			`with "zq quantize ORIGINAL --lora"`, m.Name)
	}
	return nil
}

// merge lays an adapter over the model. Tensors are still read lazily.
func (m *Model) merge(ctx context.Context, given job.Adapter, o Options) error {
	if !(math.Abs(given.Scale) <= math.MaxFloat32) {
		return fmt.Errorf("the scale %g is not a finite number", given.Scale)
	}
	if err := m.checkBasis(); err != nil {
		return err
	}
	return m.inOriginalBasis(func() error { return m.mergeAny(ctx, given, o) })
}

// mergeAny takes an adapter's folder or its GGUF.
func (m *Model) mergeAny(ctx context.Context, given job.Adapter, o Options) error {
	f, file, err := locate(ctx, given.Path, o)
	if err != nil {
		return err
	}
	if file != "" {
		return m.misfit(m.mergeFile(file, float32(given.Scale)))
	}
	a, err := m.openAdapter(ctx, f)
	if err != nil {
		return err
	}
	vocabulary := m.vocabulary()
	m.factors = m.factorsOf(a)
	if err := m.mergeAdapter(ctx, a, float32(given.Scale), o); err != nil {
		return m.misfit(err)
	}
	return m.takeText(ctx, f, vocabulary, o)
}

// misfit words an error in laying an adapter over the model, if there is one.
func (m *Model) misfit(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("it does not fit %s: %w: check that this is the model that it was trained on", m.Name, err)
}

// mergeAdapter moves each weight a share of the way to what the adapter makes of it.
func (m *Model) mergeAdapter(ctx context.Context, a *adapter.Adapter, share float32, o Options) error {
	spec, err := arch.Read(m.Meta, m.Infos())
	if err != nil {
		return err
	}
	if a.Layers != nil {
		if err := m.repeatLayers(spec, a.Layers); err != nil {
			return err
		}
	}
	bindings, err := matchAdapter(a, spec)
	if err != nil {
		return err
	}
	m.dropChangedTower(maps.Keys(a.Changes), o)
	var embedding, head *adapter.Change
	for _, b := range bindings {
		switch b.Name {
		case arch.Embedding:
			embedding = a.Changes[b.Sources[0]]
		case arch.Output:
			head = a.Changes[b.Sources[0]]
		default:
			if err := m.mergeTensor(a, b, share); err != nil {
				return fmt.Errorf("%s: %w", b.Name, err)
			}
		}
	}
	if embedding == nil && head == nil {
		return nil
	}
	return m.mergeTokenRows(ctx, tokenChanges{a.Config, embedding, head, share}, spec, o)
}

// mergeTensor applies changes in the checkpoint's layout, which is the one that they are made for, and
// converts the result again.
func (m *Model) mergeTensor(a *adapter.Adapter, b nn.Binding, share float32) error {
	t := m.Tensor(b.Name)
	if t == nil {
		weight := m.Tensor(strings.TrimSuffix(b.Name, ".bias") + ".weight")
		switch {
		case weight == nil:
			return errors.New("the model has no such tensor")
		case a.Changes[b.Sources[0]].Optional:
			return nil
		}
		// lora_bias gives a module a bias where it had none.
		t = newTensor(b.Name, b.Shape, lazytensor.Of(make([]float32, b.Shape[0]), b.Shape[0]))
		m.insertAfter(weight, t)
	}
	sources := b.Unarrange(t.values)
	for i, name := range b.Sources {
		change := a.Changes[name]
		if change == nil { // an expert that it leaves alone
			continue
		}
		var err error
		sources[i], err = change.Apply(sources[i], b.Form.Shape, b.StoredTransposed())
		if err != nil {
			return err
		}
	}
	if scale, scaled := m.Meta.Float(queryScaleKey); scaled && strings.HasSuffix(b.Name, "attn_q_norm.weight") {
		b.Scale = float32(scale)
	}
	t.blend(t.values, b.Fill(sources), share)
	return nil
}

func (m *Model) insertAfter(before, t *Tensor) {
	m.byName[t.Name] = t
	m.Tensors = slices.Insert(m.Tensors, slices.Index(m.Tensors, before)+1, t)
}

// blend gives the tensor the values that lie a share of the way from base to whole.
func (t *Tensor) blend(base, whole lazytensor.Matrix, share float32) {
	kind := t.values.FloatType()
	t.Type, t.Parts, t.values = kind, nil, whole.As(kind)
	if share == 1 {
		return
	}
	t.values = lazytensor.Combine(kind, base, whole, func(x, y []float32) {
		for i, v := range y {
			x[i] += float32(share * (v - x[i]))
		}
	})
}

// repeatLayers makes each layer a view of one of those that the model has now, and updates spec.
func (m *Model) repeatLayers(spec *arch.Spec, origins []int) error {
	if err := spec.CanRepeat(origins); err != nil {
		return fmt.Errorf("layer_replication cannot be merged: %w", err)
	}
	blocks := map[int][]*Tensor{}
	var before, after []*Tensor
	for _, t := range m.Tensors {
		var layer int
		_, err := fmt.Sscanf(t.Name, "blk.%d.", &layer)
		switch {
		case err == nil:
			blocks[layer] = append(blocks[layer], t)
		case len(blocks) == 0:
			before = append(before, t)
		default:
			after = append(after, t)
		}
	}
	var repeated []*Tensor
	for layer, origin := range origins {
		for _, t := range blocks[origin] {
			view := *t
			view.Name = fmt.Sprintf("blk.%d.%s", layer, strings.SplitN(t.Name, ".", 3)[2])
			repeated = append(repeated, &view)
		}
	}
	counted := m.countedLabel()
	m.setTensors(slices.Concat(before, repeated, after))
	m.Meta.Set(spec.Architecture+".block_count", uint32(len(origins)))
	m.relabel(counted)
	longer, err := arch.Read(m.Meta, m.Infos())
	if err != nil {
		return err
	}
	*spec = *longer
	return nil
}

func (m *Model) setTensors(tensors []*Tensor) {
	m.Tensors, m.byName = nil, nil
	for _, t := range tensors {
		m.add(t)
	}
}
