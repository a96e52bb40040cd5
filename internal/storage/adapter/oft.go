package adapter

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"gonum.org/v1/gonum/mat"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// maxNeumannTerms limits the series for a rotation. PEFT's default is 5.
const maxNeumannTerms = 64

// readOFT reads a rotation of each block of inputs, or one that all blocks share. Each is stored as the upper
// triangle of a skew-symmetric matrix.
func readOFT(m module) error {
	stored := m.left["oft_R"]
	triangles, err := m.values("oft_R", 2)
	if err != nil {
		return err
	}
	blocks, each := stored.Shape[0], stored.Shape[1]
	size := int(math.Round((1 + math.Sqrt(float64(1+8*each))) / 2))
	if size*(size-1)/2 != each {
		return errors.New("are no triangles of matrices: save it again")
	}
	rotationsOf := sync.OnceValues(func() (rotations [][]float32, err error) {
		for triangle := range slices.Chunk(triangles, each) {
			rotation, err := m.rotation(skewSymmetric(triangle, size), blocks)
			if err != nil {
				return nil, err
			}
			rotations = append(rotations, rotation)
		}
		return rotations, nil
	})
	_, err = m.setStep("weight", func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		if len(shape) != 2 || base.Columns%size != 0 || blocks > 1 && blocks*size != base.Columns {
			return base, fmt.Errorf("the adapter's %d blocks of %d inputs do not fit the shape %v", blocks, size, shape)
		}
		return base.Map(gguf.F32, func(_ int, values []float32) error {
			rotations, err := rotationsOf()
			if err == nil {
				rotateBlocks(values, rotations, size)
			}
			return err
		}), nil
	})
	return err
}

// rotateBlocks changes a row of weights as x ↦ xR on the inputs would. Each rotation is given transposed.
func rotateBlocks(row []float32, rotations [][]float32, size int) {
	sum, term := make([]float32, size), make([]float32, size)
	for block := range len(row) / size {
		values, transposed := row[block*size:][:size], rotations[block%len(rotations)]
		clear(sum)
		for input, weight := range values {
			simd.Affine(term, transposed[input*size:], 0, weight)
			simd.Add(sum, term)
		}
		copy(values, sum)
	}
}

func skewSymmetric(triangle []float32, size int) *mat.Dense {
	q := mat.NewDense(size, size, nil)
	for i := range size {
		for j := i + 1; j < size; j++ {
			q.Set(i, j, float64(triangle[0]))
			q.Set(j, i, -float64(triangle[0]))
			triangle = triangle[1:]
		}
	}
	return q
}

// rotation returns the transpose of the Cayley transform of q, or of the series that PEFT takes in its place.
func (c *Config) rotation(q *mat.Dense, blocks int) ([]float32, error) {
	size, _ := q.Dims()
	limit := c.settings.Epsilon / math.Sqrt(float64(blocks))
	if norm := mat.Norm(q, 2); c.settings.Constrained && norm > limit {
		q.Scale(limit/norm, q)
	}
	identity := mat.NewDiagDense(size, slices.Repeat([]float64{1}, size))
	r := mat.DenseCopyOf(identity)
	if c.settings.Neumann {
		addNeumannTerms(r, q, c.settings.NeumannTerms)
	} else {
		var sum, difference mat.Dense
		sum.Add(identity, q)
		difference.Sub(identity, q)
		if err := r.Solve(&sum, &difference); err != nil {
			return nil, fmt.Errorf("the adapter's rotation cannot be computed: %w", err)
		}
	}
	transposed := make([]float32, size*size)
	for i := range transposed {
		transposed[i] = float32(r.At(i%size, i/size))
	}
	return transposed, nil
}

// addNeumannTerms adds 2Q + 2Q² + ... + Qⁿ to r. PEFT gives a series of three terms a fourth, and doubles the
// last of two.
func addNeumannTerms(r, q *mat.Dense, terms int) {
	last := terms - 1
	if terms == 3 {
		last = 3
	}
	power := mat.DenseCopyOf(q)
	for n := 1; n <= last; n++ {
		r.Add(r, power)
		if n < last || n == 1 {
			r.Add(r, power)
		}
		power.Mul(power, q)
	}
}
