// Package gguf reads and writes GGUF, the model file format of llama.cpp and
// Ollama. Reading maps the file and touches only its header; writing streams
// the tensors and replaces the output in one step.
//
// Versions 2 and 3 are read and version 3 is written, all little-endian. A file
// may hold 65,536 keys, 1,048,576 tensors of up to five dimensions, 67,108,864
// array items in all, and arrays nested eight deep.
package gguf

import (
	"fmt"
	"math"
)

const (
	// maxDimensions is one more than ggml has, for the patch embedding of video models.
	maxDimensions = 5
	// maxElements leaves room to multiply by the widest type and to add padding.
	maxElements = math.MaxInt >> 4
)

// TensorInfo describes a tensor. Shape is in ggml's order, the reverse of
// PyTorch's: Shape[0] is the length of a row.
type TensorInfo struct {
	Name  string
	Type  Type
	Shape []int
}

// Columns returns the length of a row.
func (t TensorInfo) Columns() int {
	if len(t.Shape) == 0 {
		return 1
	}
	return t.Shape[0]
}

// Rows returns the number of rows: the product of all dimensions but the first.
func (t TensorInfo) Rows() int {
	rows := 1
	for i := 1; i < len(t.Shape); i++ {
		rows *= t.Shape[i]
	}
	return rows
}

// Elements returns the number of values.
func (t TensorInfo) Elements() int64 { return int64(t.Columns()) * int64(t.Rows()) }

// Bytes returns the size of the tensor's data, without padding.
func (t TensorInfo) Bytes() int64 { return int64(t.Type.RowBytes(t.Columns())) * int64(t.Rows()) }

// check makes sure that the methods above are meaningful and cannot overflow.
func (t TensorInfo) check() error {
	if t.Type.BlockSize() == 0 || t.Type >= firstOwn {
		return fmt.Errorf("tensor %.80q has unknown %v, which is retired, newer than zq or private to a fork: "+
			"start from the original model", t.Name, t.Type)
	}
	if len(t.Shape) > maxDimensions {
		return fmt.Errorf("tensor %.80q has %d dimensions; the limit is %d", t.Name, len(t.Shape), maxDimensions)
	}
	elements := 1
	for _, size := range t.Shape {
		if size < 0 || size > maxElements/elements {
			return fmt.Errorf("tensor %.80q has the impossible shape %v", t.Name, t.Shape)
		}
		elements *= max(size, 1)
	}
	if t.Columns()%t.Type.BlockSize() != 0 {
		return fmt.Errorf("tensor %.80q has rows of %d values, which do not fill %v blocks of %d",
			t.Name, t.Columns(), t.Type, t.Type.BlockSize())
	}
	return nil
}
