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
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// In llama.cpp's adapter GGUF, NAME.lora_a and NAME.lora_b change the tensor NAME by
// alpha / rank times their product. An embedding's are the other way round, with b transposed.
const (
	adapterTypeKey = "adapter.type"
	alphaKey       = "adapter.lora.alpha"
	suffixA        = ".lora_a"
	suffixB        = ".lora_b"
)

// products reads an adapter GGUF, by the names of the tensors that it changes.
func (m *Model) products() (map[string]*adapter.Product, error) {
	if kind, _ := m.Meta.String(adapterTypeKey); kind != "lora" {
		return nil, errors.New("it is a GGUF, but no LoRA adapter")
	}
	if _, activated := m.Meta.Get("adapter.alora.invocation_tokens"); activated {
		return nil, errors.New("it is switched on by tokens, so it is no fixed change to the weights")
	}
	alpha, _ := m.Meta.Float(alphaKey)
	products := map[string]*adapter.Product{}
	for _, t := range m.Tensors {
		name := strings.TrimSuffix(strings.TrimSuffix(t.Name, suffixA), suffixB)
		a, b := m.Tensor(name+suffixA), m.Tensor(name+suffixB)
		if a == nil || b == nil || len(b.Shape) < 2 || a.Elements() == 0 || b.Elements() == 0 {
			return nil, fmt.Errorf("its tensor %.120q is not one of a pair", t.Name)
		}
		p := &adapter.Product{A: a.values, B: b.values, Scale: float32(cmp.Or(alpha/float64(b.Columns()), 1))}
		if name == arch.Embedding {
			p.A, p.B = b.values.Transposed(), a.values
		}
		if p.Shape() == nil {
			return nil, fmt.Errorf("its tensors for %.120q are not two matrices of one rank", name)
		}
		products[name] = p
	}
	return products, nil
}

// mergeFile merges llama.cpp's adapter GGUF, which works for any architecture.
func (m *Model) mergeFile(path string, share float32) error {
	file, err := openGGUF(path)
	if err != nil {
		return err
	}
	m.closers = append(m.closers, file.Close)
	m.addPaths(file.Paths)
	m.factors, err = file.products()
	if err != nil {
		return err
	}
	own, _ := m.Meta.String("general.architecture")
	if other, _ := file.Meta.String("general.architecture"); other != own {
		return fmt.Errorf("it is for the architecture %.40q", other)
	}
	// llama.cpp changes the embedding and a tied head apart.
	embedding := m.Tensor(arch.Embedding)
	tied := embedding != nil && m.Tensor(arch.Output) == nil && m.Tensor("output_norm.weight") != nil
	if tied && (m.factors[arch.Embedding] != nil || m.factors[arch.Output] != nil) {
		m.add(embedding.asHead())
	}
	for _, name := range slices.Sorted(maps.Keys(m.factors)) {
		t := m.Tensor(name)
		if t == nil {
			return fmt.Errorf("the model has no tensor %.120q", name)
		}
		shape := slices.Clone(t.Shape)
		slices.Reverse(shape)
		whole, err := m.factors[name].AddTo(t.values, shape)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		t.blend(t.values, whole, share)
	}
	return nil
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
	m := &Model{Name: f.modelName() + "-LoRA", Format: "safetensors", Meta: &gguf.Metadata{}}
	if err := m.convertAdapter(ctx, f, base, o); err != nil {
		return nil, errors.Join(fmt.Errorf("the adapter %s: %w", ref, err), m.Close())
	}
	return m, nil
}

func (m *Model) convertAdapter(ctx context.Context, f *folder, base string, o Options) error {
	a, err := m.openAdapter(ctx, f)
	if err != nil {
		return err
	}
	spec, err := baseSpec(ctx, cmp.Or(base, a.Base), o)
	if err != nil {
		return fmt.Errorf("its base model, which --base names, cannot be read: %w", err)
	}
	if err := m.takeAdapter(a, spec); err != nil {
		return err
	}
	if slices.ContainsFunc(f.names, isTextFile) {
		o.Progress.Warnf(`an adapter GGUF cannot hold the tokenizer and template in %s: if they are not the base's, `+
			`merge it instead, with "zq convert BASE --lora"`, f.label)
	}
	return nil
}

func baseSpec(ctx context.Context, ref string, o Options) (*arch.Spec, error) {
	f, file, err := locate(ctx, ref, o)
	if err != nil {
		return nil, err
	}
	if file == "" {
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
	defer func() { _ = m.Close() }() // it was only read
	if err := m.checkBasis(); err != nil {
		return nil, err
	}
	return arch.Read(m.Meta, m.Infos())
}

const mergeInstead = `which an adapter GGUF cannot hold: merge it, with "zq convert BASE --lora"`

// takeAdapter makes an empty model the adapter GGUF of an adapter.
func (m *Model) takeAdapter(a *adapter.Adapter, spec *arch.Spec) error {
	if a.Layers != nil {
		return errors.New("it has layer_replication, " + mergeInstead)
	}
	bindings, err := matchAdapter(a, spec)
	if err != nil {
		return fmt.Errorf("it does not fit its base: %w", err)
	}
	var alpha float32
	for _, b := range bindings {
		products, err := productsOf(a, b)
		if err != nil {
			return err
		}
		rank := products[0].Rank()
		var as, bs []lazytensor.Matrix
		for _, p := range products {
			own := p.Scale * float32(rank)
			alpha = cmp.Or(alpha, own)
			as, bs = append(as, p.A), append(bs, scaled(p.B, own/cmp.Or(alpha, 1)))
		}
		x, shapeA := lazytensor.Stack(as), slices.Concat([]int{b.Shape[0], rank}, b.Shape[2:])
		y, shapeB := b.Arrange(bs), slices.Concat([]int{rank}, b.Shape[1:])
		if b.Form.Order.Across { // the columns are A's
			x, y = b.Arrange(as), lazytensor.Stack(bs)
		}
		if b.Name == arch.Embedding {
			x, y = y, x.Transposed()
			shapeA, shapeB = shapeB, []int{rank, b.Shape[0]}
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

// productsOf returns the change to each of a binding's sources, if they are products of one rank.
func productsOf(a *adapter.Adapter, b nn.Binding) (products []*adapter.Product, err error) {
	// The rows of a stack may be dealt out to two tensors, but not those of one matrix to a stack.
	splitsByHead := b.Form.Period != 0 && len(b.Form.Shape) == 2
	for _, name := range b.Sources {
		var p *adapter.Product
		if change := a.Changes[name]; change != nil {
			p, err = change.Product(b.Form.Shape)
		}
		if err != nil {
			return nil, fmt.Errorf("its change to %s does not fit its base (%w): if it adds tokens, merge it instead",
				b.Name, err)
		}
		if p == nil || splitsByHead || len(products) > 0 && p.Rank() != products[0].Rank() {
			return nil, fmt.Errorf("its change to %s is more than a product of one rank, %s", b.Name, mergeInstead)
		}
		products = append(products, p)
	}
	return products, nil
}

// scaled is for a module whose alpha is not the file's.
func scaled(m lazytensor.Matrix, factor float32) lazytensor.Matrix {
	if factor == 1 {
		return m
	}
	return m.Map(gguf.F32, func(_ int, values []float32) error {
		simd.Affine(values, values, 0, factor)
		return nil
	})
}
