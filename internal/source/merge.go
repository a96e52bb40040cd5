package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/rows"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/job"
)

// The keys that mark a file whose weights are not in the original's basis. Whatever
// lays an adapter or a control vector over a model must refuse one that has them.
const (
	TransformVersionKey = "zq.transform.version"
	TransformKindKey    = "zq.transform.kind"
)

func (m *Model) checkBasis() error {
	if _, folded := m.Meta.Get(TransformVersionKey); folded {
		return fmt.Errorf("%s has folded scales, so no adapter for the original fits it: merge the adapter first, with \"zq quantize ORIGINAL --lora\"", m.Name)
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
	f, file, err := locate(ctx, given.Path, o)
	if err != nil {
		return err
	}
	var changed map[string]rows.Matrix
	untie := f == nil // as llama.cpp and PEFT run an adapter, but not MLX
	if f == nil {
		changed, err = m.underFile(file)
	} else {
		var a *adapter
		if a, err = readAdapter(ctx, f); err != nil {
			return err
		}
		m.closers, m.Paths, untie = append(m.closers, a.close), append(m.Paths, a.paths...), a.config.Type != ""
		changed, err = m.under(a)
		m.factors = m.factorsOf(a)
	}
	if err != nil {
		return fmt.Errorf("it does not fit %s: %w: give the model that it was trained on", m.Name, err)
	}
	_, head := changed[model.Output]
	if _, embedding := changed[model.Embedding]; (head || embedding && untie) && m.Tensor(model.Output) == nil && m.Tensor("output_norm.weight") != nil {
		own := *m.Tensor(model.Embedding)
		own.Name = model.Output
		m.add(&own)
	}
	for name, whole := range changed {
		t := m.Tensor(name)
		t.values = blend(t.values, whole, float32(given.Scale))
		t.Type, t.Parts = t.values.Type, nil
	}
	return nil
}

// target returns the tensor that a change applies to, which for a tied head is the embedding.
func (m *Model) target(name string) (*Tensor, error) {
	t := m.Tensor(name)
	if t == nil && name == model.Output {
		t = m.Tensor(model.Embedding)
	}
	if t == nil {
		return nil, fmt.Errorf("the model has no tensor %.120q", name)
	}
	return t, nil
}

// under returns the tensors that an adapter changes, as they become.
func (m *Model) under(a *adapter) (map[string]rows.Matrix, error) {
	spec, err := model.Read(m.Meta, m.Infos())
	if err != nil {
		return nil, err
	}
	changed := map[string]rows.Matrix{}
	if err := m.replace(spec, a, changed); err != nil {
		return nil, err
	}
	bindings, err := a.match(spec)
	if err != nil {
		return nil, err
	}
	for _, b := range bindings {
		t, err := m.target(b.Name)
		if err != nil {
			return nil, err
		}
		base, replaced := changed[b.Name]
		if !replaced {
			base = t.values
		}
		if changed[b.Name], err = a.apply(b, base); err != nil {
			return nil, err
		}
	}
	return changed, nil
}

// replace adds to changed the tensors that an adapter has whole.
func (m *Model) replace(spec *model.Spec, a *adapter, changed map[string]rows.Matrix) error {
	stored := map[string]model.Stored{}
	for name, t := range a.replacements {
		stored[name] = model.Stored{Shape: t.Shape}
	}
	bindings, err := spec.MatchSome(stored, false)
	for _, b := range bindings {
		sources := make([]rows.Matrix, len(b.Sources))
		for i, name := range b.Sources {
			if name == "" {
				return fmt.Errorf("it replaces only some of the experts of %s", b.Name)
			}
			if sources[i], err = a.replacements[name].Matrix(); err != nil {
				return err
			}
		}
		if _, err := m.target(b.Name); err != nil {
			return err
		}
		changed[b.Name] = b.Fill(sources)
	}
	return err
}

func (a *adapter) match(spec *model.Spec) ([]model.Binding, error) {
	stored := map[string]model.Stored{}
	for name, change := range a.changes {
		stored[name] = model.Stored{Shape: change.shape}
	}
	return spec.MatchSome(stored, true)
}

// apply returns a tensor with the adapter's low-rank changes to it.
func (a *adapter) apply(b model.Binding, base rows.Matrix) (_ rows.Matrix, err error) {
	var lengths []float32
	deltas := make([]rows.Matrix, len(b.Sources))
	for i, name := range b.Sources {
		change := a.changes[name]
		if change == nil { // an expert that it leaves alone
			deltas[i] = rows.New(gguf.F32, b.Form.Shape[0], b.Form.Shape[1], nil, func(_, _ int, dst []float32, _ *[]byte) error {
				clear(dst)
				return nil
			})
			continue
		}
		if deltas[i], err = change.delta(); err == nil && change.lengths != nil {
			lengths, err = change.rowLengths(b)
		}
		if err != nil {
			return base, err
		}
	}
	sum := add(base, b.Arrange(deltas))
	if lengths == nil {
		return sum, nil
	}
	return sum.Map(gguf.F32, func(row int, values []float32) error {
		var squares float64
		for _, v := range values {
			squares += float64(v * v)
		}
		simd.Affine(values, values, 0, lengths[row]/float32(math.Sqrt(squares)))
		return nil
	}), nil
}

func (l *lowRank) rowLengths(b model.Binding) ([]float32, error) {
	m, err := l.lengths.Matrix()
	if err == nil && !b.Form.Plain() {
		err = fmt.Errorf("zq cannot merge DoRA into %s", b.Name)
	}
	if err != nil {
		return nil, err
	}
	return b.Arrange([]rows.Matrix{m.Transposed()}).All()
}

// delta returns the product. No multiplication is fused with an addition, so it is the
// same on every machine.
func (l *lowRank) delta() (rows.Matrix, error) {
	a, aErr := l.a.All()
	b, bErr := l.b.All()
	rank, inputs, each := l.b.Columns, l.a.Columns, l.shape[len(l.shape)-2]
	return rows.New(gguf.F32, l.b.Rows, inputs, nil, func(first, count int, dst []float32, _ *[]byte) error {
		term := make([]float32, inputs)
		clear(dst)
		for row := first; row < first+count; row++ {
			for k, factor := range b[row*rank:][:rank] {
				simd.Affine(term, a[(row/each*rank+k)*inputs:], 0, factor*l.scale)
				simd.Add(dst[(row-first)*inputs:][:inputs], term)
			}
		}
		return nil
	}), cmp.Or(aErr, bErr)
}

// combine returns a matrix whose pieces are x's, after change has seen the same piece of y.
func combine(t gguf.Type, x, y rows.Matrix, change func(x, y []float32)) rows.Matrix {
	return rows.New(t, x.Rows, x.Columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		other := make([]float32, len(dst))
		err := cmp.Or(x.Floats(first, count, dst, scratch), y.Floats(first, count, other, scratch))
		change(dst, other)
		return err
	})
}

func add(x, y rows.Matrix) rows.Matrix { return combine(gguf.F32, x, y, simd.Add) }

// blend goes a share of the way from base to whole.
func blend(base, whole rows.Matrix, share float32) rows.Matrix {
	if share == 1 {
		return whole.As(base.FloatType())
	}
	return combine(base.FloatType(), base, whole, func(x, y []float32) {
		for i, v := range y {
			x[i] += float32(share * (v - x[i]))
		}
	})
}

// underFile is under for llama.cpp's adapter GGUF, which works for any architecture.
func (m *Model) underFile(path string) (map[string]rows.Matrix, error) {
	file, err := openGGUF(path)
	if err != nil {
		return nil, err
	}
	m.closers, m.Paths = append(m.closers, file.Close), append(m.Paths, file.Paths...)
	changes, err := file.lowRanks()
	m.factors = changes
	if own, _ := m.Meta.String("general.architecture"); err == nil {
		if other, _ := file.Meta.String("general.architecture"); other != own {
			err = fmt.Errorf("it is for the architecture %.40q", other)
		}
	}
	changed := map[string]rows.Matrix{}
	for _, name := range slices.Sorted(maps.Keys(changes)) {
		t, targetErr := m.target(name)
		if err = cmp.Or(err, targetErr); err != nil {
			break
		}
		if l := changes[name]; l.b.Rows != t.Rows() || l.a.Columns != t.Columns() {
			return nil, errors.New("its shape for " + name + " is not the model's")
		}
		var delta rows.Matrix
		delta, err = changes[name].delta()
		changed[name] = add(t.values, delta)
	}
	return changed, err
}
