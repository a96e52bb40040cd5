package dequantize

import (
	"iter"
	"slices"

	"github.com/zenlm/zq/internal/checkpoint"
	"github.com/zenlm/zq/internal/mapped"
	"github.com/zenlm/zq/internal/rows"
)

// guard is the mapped files that some tensors lie in. The readers use those bytes in place, since a copy
// would take as much memory as the checkpoint. So each reading must end in an error if a file has changed.
type guard []*mapped.File

func guardOf(tensors iter.Seq[*checkpoint.Tensor]) (g guard) {
	for t := range tensors {
		if file := mapped.Holding(t.Data); !slices.Contains(g, file) {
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
func (g guard) opener(open func() (rows.Matrix, error)) func() (rows.Matrix, error) {
	return func() (rows.Matrix, error) {
		var m rows.Matrix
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
		return rows.New(m.Type, m.Rows, m.Columns, bytes, floats), err
	}
}
