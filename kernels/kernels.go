// Package kernels encodes, decodes and multiplies GGUF tensors on the CPU: F32,
// F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, the IQ types from
// IQ1_S to IQ4_XS, and MXFP4. It also decodes and multiplies TQ1_0, TQ2_0, Q1_0, Q2_0,
// NVFP4 and F8_E4M3. It is a facade over the internal packages.
package kernels

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// Encode rounds rows of the given number of columns to type t. importance is nil,
// or the mean square of each column's input. The bytes are the same on every
// machine; a later release may choose better ones. A value that is not finite,
// or that overflows a float type, is an error; a quantized type clips.
func Encode(t gguf.Type, values []float32, columns int, importance []float32) ([]byte, error) {
	if err := quantblock.Encodable(t); err != nil {
		return nil, err
	}
	data := make([]byte, t.RowBytes(len(values)))
	if err := quantblock.Encode(t, values, columns, importance, data); err != nil {
		return nil, fmt.Errorf("cannot encode the matrix as %s: %w", t, err)
	}
	return data, nil
}

// Decode expands whole blocks of type t.
func Decode(t gguf.Type, data []byte) ([]float32, error) {
	if err := quantblock.Supported(t); err != nil {
		return nil, err
	}
	if len(data)%t.BlockBytes() != 0 {
		return nil, fmt.Errorf("%d bytes are not whole %s blocks of %d", len(data), t, t.BlockBytes())
	}
	values := make([]float32, len(data)/t.BlockBytes()*t.BlockSize())
	return values, quantblock.Decode(t, data, values)
}

// Matrix is weights laid out for multiplying. It is safe for concurrent use.
type Matrix struct {
	packed *matmul.Matrix
}

// NewMatrix copies rows of the given number of columns, stored in type t.
func NewMatrix(t gguf.Type, data []byte, columns int) (*Matrix, error) {
	if err := quantblock.Supported(t); err != nil {
		return nil, err
	}
	rowBytes := t.RowBytes(columns)
	if columns/t.BlockSize() > len(data) || rowBytes <= 0 || len(data)%rowBytes != 0 {
		return nil, fmt.Errorf("%d bytes are not whole %s rows of %d columns", len(data), t, columns)
	}
	pool := parallel.NewPool(0)
	defer pool.Close()
	packed, err := matmul.Pack(pool, t, len(data)/rowBytes, columns, func(first, count int, _ *[]byte) ([]byte, error) {
		return data[first*rowBytes:][:count*rowBytes], nil
	})
	if err != nil {
		return nil, err
	}
	return &Matrix{packed}, nil
}

// Multiply takes inputs as [tokens][columns] and returns [tokens][rows], using the
// given number of threads (0 for all). A quantized matrix sees its inputs rounded
// to 8 bits, as in llama.cpp. It is batch invariant: a token's result does not
// depend on the threads or on the other tokens.
func (m *Matrix) Multiply(inputs []float32, threads int) ([]float32, error) {
	if m.packed == nil {
		return nil, errors.New("the matrix has no weights: make it with NewMatrix")
	}
	if len(inputs)%m.packed.Columns != 0 {
		return nil, fmt.Errorf("%d inputs are not whole rows of %d columns", len(inputs), m.packed.Columns)
	}
	out := make([]float32, len(inputs)/m.packed.Columns*m.packed.Rows)
	if len(out) > 0 {
		pool := parallel.NewPool(threads)
		defer pool.Close()
		matmul.NewMultiplier(pool).Multiply(inputs, matmul.Product{Matrix: m.packed, Out: out})
	}
	return out, nil
}
