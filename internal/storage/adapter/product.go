package adapter

import (
	"errors"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Product is Scale × B × A, a change of low rank. For a stack of experts, A and B are stacks too.
type Product struct {
	A, B  lazytensor.Matrix // [rank][inputs] and [outputs][rank]
	Scale float32
}

var errRanks = errors.New("are not two matrices of one rank: save it again")

// Rank returns the rank of one matrix in a stack.
func (p *Product) Rank() int { return p.B.Columns }

// Shape returns the shape of the change, in PyTorch's order, or nil if the factors do not fit together.
func (p *Product) Shape() []int {
	if p.Rank() == 0 || p.A.Rows == 0 || p.A.Rows%p.Rank() != 0 {
		return nil
	}
	switch experts := p.A.Rows / p.Rank(); {
	case experts == 1:
		return []int{p.B.Rows, p.A.Columns}
	case p.B.Rows%experts == 0:
		return []int{experts, p.B.Rows / experts, p.A.Columns}
	}
	return nil
}

// check refuses a tensor of another shape. A stack of one is a matrix.
func (p *Product) check(shape []int) error {
	if len(shape) == 3 && shape[0] == 1 {
		shape = shape[1:]
	}
	return checkShape(p.Shape(), shape)
}

// values returns the product. No multiplication is fused with an addition, so it is the same on every machine.
func (p *Product) values() (lazytensor.Matrix, error) {
	a, err := finite(p.A)
	if err != nil {
		return lazytensor.Matrix{}, err
	}
	b, err := finite(p.B)
	if err != nil {
		return lazytensor.Matrix{}, err
	}
	rank, inputs := p.Rank(), p.A.Columns
	outputs := p.B.Rows / (p.A.Rows / rank) // of one expert
	return lazytensor.New(gguf.F32, p.B.Rows, inputs, nil, func(first, count int, dst []float32, _ *[]byte) error {
		term := make([]float32, inputs)
		clear(dst)
		for row := first; row < first+count; row++ {
			for k, factor := range b[row*rank:][:rank] {
				simd.Affine(term, a[(row/outputs*rank+k)*inputs:], 0, factor*p.Scale)
				simd.Add(dst[(row-first)*inputs:][:inputs], term)
			}
		}
		return nil
	}), nil
}

// AddTo returns the sum of the product and a tensor of a shape.
func (p *Product) AddTo(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
	if err := p.check(shape); err != nil {
		return base, err
	}
	values, err := p.values()
	return lazytensor.Combine(gguf.F32, base, values, simd.Add), err
}

// product takes two matrices that must be there. With flipped, they are the factors of the transpose, as
// PEFT stores an embedding's.
func (m module) product(roleA, roleB string, flipped bool) (*Product, error) {
	a, err := m.matrix(roleA, 2)
	if err != nil {
		return nil, err
	}
	b, err := m.matrix(roleB, 2)
	if err != nil {
		return nil, err
	}
	if flipped {
		a, b = b.Transposed(), a.Transposed()
	}
	return &Product{A: a, B: b, Scale: 1}, nil
}

// plainProduct is product for one matrix, not a stack.
func (m module) plainProduct(roleA, roleB string, flipped bool) (*Product, error) {
	p, err := m.product(roleA, roleB, flipped)
	if err == nil && p.A.Rows != p.Rank() {
		return nil, errRanks
	}
	return p, err
}

// setProduct makes a parameter's change a product, which may depend on the parameter's shape.
func (m module) setProduct(parameter string, productFor func(shape []int) (*Product, error)) (*Change, error) {
	checked := func(shape []int) (*Product, error) {
		p, err := productFor(shape)
		if err != nil {
			return nil, err
		}
		return p, p.check(shape)
	}
	change, err := m.setStep(parameter, func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		p, err := checked(shape)
		if err != nil {
			return base, err
		}
		return p.AddTo(base, shape)
	})
	if err == nil {
		change.product = checked
	}
	return change, err
}

// addProduct makes a product the change to the module's weight.
func (m module) addProduct(p *Product) (*Change, error) {
	change, err := m.setProduct("weight", func([]int) (*Product, error) { return p, nil })
	if err == nil {
		change.height = p.B.Rows
	}
	return change, err
}

// scaleRows returns a matrix with each row multiplied by its factor.
func scaleRows(m lazytensor.Matrix, factors []float32) lazytensor.Matrix {
	return m.Map(gguf.F32, func(row int, values []float32) error {
		simd.Affine(values, values, 0, factors[row])
		return nil
	})
}

// scaleColumns returns a matrix with each column multiplied by its factor.
func scaleColumns(m lazytensor.Matrix, factors []float32) lazytensor.Matrix {
	return m.Map(gguf.F32, func(_ int, values []float32) error {
		simd.Multiply(values, factors)
		return nil
	})
}

// containsAny reports whether any of some words is part of a name.
func containsAny(name string, words []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) })
}
