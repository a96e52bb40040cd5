package source

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Patched returns a tensor of t's type, whose bytes are t's after a change. They are still read lazily.
// change gets whole rows, from first on.
func (t *Tensor) Patched(change func(first int, data []byte)) *Tensor {
	stored := t.values
	read := func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := stored.Read(first, count, scratch)
		if err != nil {
			return nil, err
		}
		own := lazytensor.Grow(scratch, len(data))
		copy(own, data)
		change(first, own)
		return own, nil
	}
	return newTensor(t.Name, t.Shape, lazytensor.New(t.Type, stored.Rows, stored.Columns, read, nil))
}

// RoundTo makes a tensor of an overlay one of another type. It is rounded to nearest as it is read.
func (t *Tensor) RoundTo(typ gguf.Type) {
	t.Parts, t.Type, t.values = nil, typ, t.values.As(typ)
}
