package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/rows"
	"github.com/zenlm/zq/internal/simd"
)

// In llama.cpp's adapter GGUF, NAME.lora_a and NAME.lora_b change the tensor NAME by
// alpha / rank times their product. An embedding's are the other way round, with b transposed.
const (
	adapterTypeKey = "adapter.type"
	alphaKey       = "adapter.lora.alpha"
	suffixA        = ".lora_a"
	suffixB        = ".lora_b"
)

// lowRanks reads an adapter GGUF, by the names of the tensors that it changes.
func (m *Model) lowRanks() (map[string]*lowRank, error) {
	if kind, _ := m.Meta.String(adapterTypeKey); kind != "lora" {
		return nil, errors.New("it is a GGUF, but no LoRA adapter")
	}
	if _, activated := m.Meta.Get("adapter.alora.invocation_tokens"); activated {
		return nil, errors.New("it is switched on by tokens, so it is no fixed change to the weights")
	}
	alpha, _ := m.Meta.Float(alphaKey)
	changes := map[string]*lowRank{}
	for _, t := range m.Tensors {
		name := strings.TrimSuffix(strings.TrimSuffix(t.Name, suffixA), suffixB)
		a, b := m.Tensor(name+suffixA), m.Tensor(name+suffixB)
		if a == nil || b == nil || len(b.Shape) < 2 || a.Elements() == 0 || b.Elements() == 0 {
			return nil, fmt.Errorf("its tensor %.120q is not one of a pair", t.Name)
		}
		l := &lowRank{a: a.values, b: b.values, shape: []int{b.Shape[1], a.Columns()}, scale: float32(cmp.Or(alpha/float64(b.Columns()), 1))}
		if name == model.Embedding {
			l.a, l.b, l.shape = b.values.Transposed(), a.values, []int{a.Rows(), b.Rows()}
		}
		if l.a.Rows != l.b.Rows/l.shape[0]*l.b.Columns {
			return nil, fmt.Errorf("its tensors for %.120q %w", name, errPair)
		}
		changes[name] = l
	}
	return changes, nil
}

// OpenOrAdapter is Open, but gives an adapter's folder as llama.cpp's adapter GGUF. That
// needs the config of its base; "" means the one that the adapter names.
func OpenOrAdapter(ctx context.Context, ref, base string, o Options) (*Model, error) {
	f, _, err := locate(ctx, ref, o)
	if err != nil {
		return nil, err
	}
	if f == nil || !f.isAdapter() {
		if base != "" {
			o.Progress.Warnf("--base is not used, since %s is no adapter: to merge one, use --lora", ref)
		}
		return Open(ctx, ref, o)
	}
	a, err := readAdapter(ctx, f)
	if err != nil {
		return nil, err
	}
	m := &Model{Name: f.modelName() + "-LoRA", Format: "safetensors", Meta: &gguf.Metadata{}, Paths: a.paths, closers: []func() error{a.close}}
	spec, err := baseSpec(ctx, cmp.Or(base, a.config.Base, a.config.Model), o)
	if err == nil {
		err = m.takeAdapter(a, spec)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("the adapter %s: %w", ref, err), m.Close())
	}
	return m, nil
}

func baseSpec(ctx context.Context, ref string, o Options) (spec *model.Spec, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("its base model, which --base names, cannot be read: %w", err)
		}
	}()
	f, file, err := locate(ctx, ref, o)
	if err != nil {
		return nil, err
	}
	if f != nil {
		conversion, _, err := readConfig(ctx, f)
		if err != nil {
			return nil, err
		}
		return &conversion.Spec, nil
	}
	m, err := openGGUF(file)
	if err != nil {
		return nil, err
	}
	spec, err = model.Read(m.Meta, m.Infos())
	return spec, cmp.Or(err, m.checkBasis(), m.Close())
}

func (m *Model) takeAdapter(a *adapter, spec *model.Spec) error {
	const wayOut = "which an adapter GGUF cannot hold: merge it, with \"zq convert BASE --lora\""
	for _, name := range slices.Sorted(maps.Keys(a.replacements)) {
		// PEFT saves an embedding that it adapts, unchanged.
		if a.changes[name] == nil {
			return fmt.Errorf("it has all of %.120q, %s", name, wayOut)
		}
	}
	bindings, err := a.match(spec)
	if err != nil {
		return fmt.Errorf("it does not fit its base: %w", err)
	}
	var alpha float32
	for _, b := range bindings {
		var as, bs []rows.Matrix
		for _, name := range b.Sources {
			l := a.changes[name]
			if l == nil || l.lengths != nil || b.Form.Period != 0 || len(bs) > 0 && l.b.Columns != bs[0].Columns {
				return fmt.Errorf("its change to %s is DoRA, or not of one rank throughout, %s", b.Name, wayOut)
			}
			alpha = cmp.Or(alpha, l.scale*float32(l.b.Columns))
			as, bs = append(as, l.a), append(bs, scaled(l.b, l.scale*float32(l.b.Columns)/cmp.Or(alpha, 1)))
		}
		x, y, rank := rows.Stack(as), b.Arrange(bs), bs[0].Columns
		shapeA, shapeB := slices.Concat([]int{b.Shape[0], rank}, b.Shape[2:]), slices.Concat([]int{rank}, b.Shape[1:])
		if b.Name == model.Embedding {
			x, y, shapeA, shapeB = y, x.Transposed(), shapeB, []int{rank, b.Shape[0]}
		}
		m.add(newTensor(b.Name+suffixA, shapeA, x))
		m.add(newTensor(b.Name+suffixB, shapeB, y))
	}
	m.Meta.Set("general.architecture", spec.Architecture)
	m.Meta.Set("general.type", "adapter")
	m.Meta.Set("general.name", m.Name)
	m.Meta.Set(adapterTypeKey, "lora")
	m.Meta.Set(alphaKey, alpha)
	return nil
}

// scaled is for a module whose alpha is not the file's.
func scaled(m rows.Matrix, factor float32) rows.Matrix {
	if factor == 1 {
		return m
	}
	return m.Map(gguf.F32, func(_ int, values []float32) error {
		simd.Affine(values, values, 0, factor)
		return nil
	})
}
