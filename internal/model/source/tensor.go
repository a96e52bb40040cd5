package source

import (
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Tensor is a tensor as a GGUF holds it. From a checkpoint, vectors, routers and position
// embeddings are F32, and other matrices keep their stored type, or have the one that
// holds their integers. From a GGUF, every tensor keeps its type.
type Tensor struct {
	gguf.TensorInfo
	// Parts is nil unless the tensor is a base's, under a delta or in a variant.
	Parts *Parts

	values     lazytensor.Matrix
	unreadable error
}

func newTensor(name string, shape []int, values lazytensor.Matrix) *Tensor {
	return &Tensor{TensorInfo: gguf.TensorInfo{Name: name, Type: values.Type, Shape: shape}, values: values}
}

func storedTensor(info gguf.TensorInfo, data []byte) *Tensor {
	return newTensor(info.Name, info.Shape, lazytensor.Stored(info.Type, info.Rows(), info.Columns(), data))
}

// Read returns count rows from first on, in Type and in GGUF's layout: see lazytensor.Matrix.Read.
func (t *Tensor) Read(first, count int, scratch *[]byte) ([]byte, error) {
	if t.unreadable != nil {
		return nil, t.named(t.unreadable)
	}
	data, err := t.values.Read(first, count, scratch)
	return data, t.named(err)
}

// Floats puts count rows from first on into the start of dst. They are exact even where
// Read rounds: for a quantized checkpoint, or under an adapter.
func (t *Tensor) Floats(first, count int, dst []float32, scratch *[]byte) error {
	if t.unreadable != nil {
		return t.named(t.unreadable)
	}
	return t.named(t.values.Floats(first, count, dst, scratch))
}

func (t *Tensor) named(err error) error {
	if err != nil {
		return fmt.Errorf("reading tensor %q: %w", t.Name, err)
	}
	return nil
}

// SampleRows returns count rows, at most height, spread over a matrix. Their gaps are
// uneven, so that they do not all fall on one place in a head.
func SampleRows(height, count int) []int {
	rows, gap := make([]int, count), height/count
	for i := range rows {
		rows[i] = i*height/count + i*37%gap
	}
	return rows
}

// InMemory returns a tensor that belongs to no model.
func InMemory(info gguf.TensorInfo, data []byte) *Tensor { return storedTensor(info, data) }
