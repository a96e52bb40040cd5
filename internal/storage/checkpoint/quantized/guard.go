package quantized

import (
	"iter"
	"slices"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// guard is the mapped files that some tensors lie in. The readers use those bytes in place, since a copy
// would take as much memory as the checkpoint. So each reading must end in an error if a file has changed.
type guard []*mmap.File

func guardOf(tensors iter.Seq[*checkpoint.Tensor]) (g guard) {
	for t := range tensors {
		if file := mmap.Holding(t.Data); !slices.Contains(g, file) {
			g = append(g, file)
		}
	}
	return g
}

func (g guard) read(use func() error) error {
	if len(g) == 0 {
		return use()
	}
	return g[0].Read(func() error { return g[1:].read(use) })
}

// opener puts a weight's Open under the guard, and each reading of the matrix that it returns.
func (g guard) opener(open func() (lazytensor.Matrix, error)) func() (lazytensor.Matrix, error) {
	return func() (lazytensor.Matrix, error) {
		var m lazytensor.Matrix
		err := g.read(func() (err error) {
			m, err = open()
			return err
		})
		bytes := func(first, count int, scratch *[]byte) (data []byte, err error) {
			err = g.read(func() (err error) {
				data, err = m.Read(first, count, scratch)
				return err
			})
			return data, err
		}
		floats := func(first, count int, dst []float32, scratch *[]byte) error {
			return g.read(func() error { return m.Floats(first, count, dst, scratch) })
		}
		return lazytensor.New(m.Type, m.Rows, m.Columns, bytes, floats), err
	}
}
