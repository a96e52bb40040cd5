package engine

import (
	"math"

	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// norm is an RMS norm, or if centred a layer norm. A nil one changes nothing.
type norm struct {
	weight, bias []float32
	epsilon      float32
	centred      bool

	cardWeight, cardBias gpu.Memory
}

// Normalize sets dst, which may be x, to the norm of one vector.
func (n *norm) Normalize(dst, x []float32) {
	width := float32(len(x))
	if n.centred {
		simd.Affine(dst, x, -simd.Sum(x)/width, 1)
		x = dst
	}
	squares := simd.Dot(x, x)
	// squares - squares is NaN after an overflow, which would otherwise scale x to a sound-looking zero.
	simd.Affine(dst, x, squares-squares, float32(1/math.Sqrt(float64(squares/width+n.epsilon))))
	simd.Multiply(dst, n.weight)
	if n.bias != nil {
		simd.Add(dst, n.bias)
	}
}

func (n *norm) normalizer() matrix.Normalizer {
	if n == nil {
		return nil
	}
	return n
}

const rowsPerTask = 16

// normalizing is the round that applies a norm to rows.
type normalizing struct {
	*norm
	dst, x []float32
}

func (r *normalizing) Task(_, index int) {
	width := len(r.weight)
	for at := index * rowsPerTask * width; at < min(len(r.x), (index+1)*rowsPerTask*width); at += width {
		r.Normalize(r.dst[at:][:width], r.x[at:][:width])
	}
}

func (m *Model) normalizeInto(dst, x []float32, n *norm) {
	m.buffers.normalizing = normalizing{n, dst, x}
	m.pool.Do((len(x)/len(n.weight)+rowsPerTask-1)/rowsPerTask, &m.buffers.normalizing)
}

// normalize applies n to each row of x.
func (m *Model) normalize(x []float32, n *norm) {
	if n != nil {
		m.normalizeInto(x, x, n)
	}
}

// normed returns the normalized rows of x, in a buffer that the next call reuses.
func (m *Model) normed(x []float32, n *norm) []float32 {
	if m.buffers.normed = matrix.Grow(m.buffers.normed, len(x)); n == nil {
		copy(m.buffers.normed, x)
	} else {
		m.normalizeInto(m.buffers.normed, x, n)
	}
	return m.buffers.normed
}
