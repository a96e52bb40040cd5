package source

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/job"
)

// Parts is a tensor as a sum, whose terms can be multiplied apart. All but Base may be nil.
type Parts struct {
	// Base has the first rows, and Added the rest.
	Base, Added *Tensor
	// Codes is added to them, and so is Up × Down.
	Codes, Down, Up *Tensor
}

func (t *Tensor) part(values lazytensor.Matrix) *Tensor {
	return newTensor(t.Name, []int{values.Columns, values.Rows}, values)
}

// root returns the tensor that t is a mere view of, or t.
func (t *Tensor) root() *Tensor {
	if t.Parts != nil && *t.Parts == (Parts{Base: t.Parts.Base}) {
		return t.Parts.Base
	}
	return t
}

// Values returns the tensor's rows. A nil tensor has none.
func (t *Tensor) Values() lazytensor.Matrix {
	if t == nil {
		return lazytensor.Matrix{}
	}
	return t.values
}

// Counterpart returns the tensor that stands in the place of another model's, or nil.
func (m *Model) Counterpart(name string) *Tensor {
	t := m.Tensor(name)
	if t == nil && name == arch.Output { // the head is tied
		return m.Tensor(arch.Embedding)
	}
	return t
}

// Extended returns a tensor of t's shape, with base's rows and then those of t that base lacks.
func (t *Tensor) Extended(base *Tensor) *Tensor {
	shared := min(t.Rows(), base.Rows())
	return newTensor(t.Name, t.Shape, lazytensor.Extend(base.values, t.values.Slice(shared, t.Rows()-shared), t.Rows()))
}

// Less returns t - base, which is of its shape.
func (t *Tensor) Less(base *Tensor) *Tensor {
	return newTensor(t.Name, t.Shape, lazytensor.Combine(gguf.F32, t.values, base.values, func(x, y []float32) {
		simd.Affine(y, y, 0, -1)
		simd.Add(x, y)
	}))
}

// Compose makes a float tensor of an overlay the sum of base and some codes. added has
// the rows that base lacks, in the tensor's type.
func (t *Tensor) Compose(base *Tensor, added []byte, codeType gguf.Type, codes []byte) {
	columns := t.Columns()
	rest := lazytensor.Stored(t.Type, len(added)/t.Type.RowBytes(columns), columns, added)
	t.Parts = &Parts{Base: base, Codes: t.part(lazytensor.Stored(codeType, t.Rows(), columns, codes))}
	if rest.Rows > 0 {
		t.Parts.Added = t.part(rest)
	}
	extended := lazytensor.Extend(base.values, rest, t.Rows())
	t.values = lazytensor.Combine(t.Type, extended, t.Parts.Codes.values, simd.Add)
}

// Vary returns the model under a delta or an adapter, as a second view whose tensors have Parts
// where they can, and a digest of the change. The view must be closed before m.
func (m *Model) Vary(ctx context.Context, given job.Adapter, o Options) (view *Model, digest string, err error) {
	if given.Delta && m.fingerprint == "" {
		m.fingerprint, err = m.Fingerprint(ctx, o.Threads)
		if err != nil {
			return nil, "", err
		}
	}
	view = m.Overlay()
	view.Meta, view.Paths, view.fingerprint = m.Meta.Clone(), nil, m.fingerprint
	for i, t := range view.Tensors {
		t.Parts = &Parts{Base: m.Tensors[i]}
	}
	err = view.change(ctx, given, o)
	if err == nil {
		digest, err = digestOf(view.Paths, given.Scale)
	}
	if err != nil {
		return nil, "", errors.Join(err, view.Close())
	}
	for name, p := range view.factors {
		if t := view.Tensor(name); t != nil && len(t.Shape) == 2 {
			down, up := p.A.As(gguf.F32), scaled(p.B, p.Scale*float32(given.Scale)).As(gguf.F32)
			t.Parts = &Parts{Base: m.Counterpart(name), Down: t.part(down), Up: t.part(up)}
		}
	}
	return view, digest, nil
}

// factorsOf returns an adapter's changes by the model's names, or nil if they are more than products.
func (m *Model) factorsOf(a *adapter.Adapter) map[string]*adapter.Product {
	for _, change := range a.Changes {
		if change.Replaces() {
			return nil
		}
	}
	file := &Model{Meta: &gguf.Metadata{}}
	spec, err := arch.Read(m.Meta, m.Infos())
	if err != nil {
		return nil
	}
	if err := file.takeAdapter(a, spec); err != nil {
		return nil
	}
	factors, _ := file.products() // nil says as much
	return factors
}

func digestOf(paths []string, scale float64) (string, error) {
	digest := sha256.New()
	for _, path := range slices.Sorted(slices.Values(paths)) {
		file, err := mmap.Open(path)
		if err != nil {
			return "", err
		}
		_, err = io.Copy(digest, io.NewSectionReader(file, 0, int64(len(file.Bytes()))))
		_ = file.Close() // it was only read
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x:%g", digest.Sum(nil), scale), nil
}
