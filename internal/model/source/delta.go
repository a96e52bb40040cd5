package source

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	"github.com/zenlm/zq/internal/storage/deltafile"
)

// applyDelta makes the model the fine-tune that a delta holds. Tensors are still read lazily.
func (m *Model) applyDelta(ctx context.Context, path string, o Options) error {
	f, err := deltafile.Open(path)
	if err != nil {
		return err
	}
	m.closers, m.Paths = append(m.closers, f.Close), append(m.Paths, path)
	if m.fingerprint == "" && !o.HeadersOnly {
		m.fingerprint, err = m.Fingerprint(ctx, o.Threads)
		if err != nil {
			return err
		}
	}
	if m.fingerprint != f.Base && !o.HeadersOnly {
		return fmt.Errorf("it was made against other weights than those of %s: "+
			"give its base, %.100q, in the type that it had", m.Name, f.BaseName)
	}
	meta, err := f.Keys(m.Meta)
	if err != nil {
		return err
	}
	fine := &Model{}
	for i := range f.Entries {
		t, err := m.underDelta(f, &f.Entries[i])
		if err != nil {
			return fmt.Errorf("tensor %.120q: %w", f.Entries[i].Name, err)
		}
		fine.add(t)
	}
	m.Name = notInNames.ReplaceAllString(f.Name, "_")
	m.Meta, m.Tensors, m.byName = meta, fine.Tensors, fine.byName
	m.fingerprint = ""
	return nil
}

// notInNames is what could lead a default output into another folder.
var notInNames = regexp.MustCompile(`^\.|^$|[/\\:[:cntrl:]]`)

func (m *Model) underDelta(f *deltafile.File, e *deltafile.Entry) (*Tensor, error) {
	base := m.Counterpart(e.Name)
	fits := base != nil && base.Columns() == e.Columns()
	switch {
	case e.Whole != nil:
		return storedTensor(e.TensorInfo, e.Whole), nil
	case e.Packed != nil:
		return newTensor(e.Name, e.Shape, e.Unpack(base.Values())), nil
	case fits && e.Codes != nil && len(e.Added) == max(e.Rows()-base.Rows(), 0)*e.Type.RowBytes(e.Columns()):
		t := &Tensor{TensorInfo: e.TensorInfo}
		t.Compose(base.root(), e.Added, f.CodeType(), e.Codes)
		return t, nil
	case fits && e.Codes == nil && base.Rows() == e.Rows() && base.Type == e.Type:
		return &Tensor{
			TensorInfo: e.TensorInfo, Parts: &Parts{Base: base.root()},
			values: base.values, unreadable: base.unreadable,
		}, nil
	}
	return nil, errors.New("it does not fit the base's: create the delta again")
}
