package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// int16Format is like the paired format, but of 16-bit integers. Each row and each token has
// one step, from simd.Int16Step, and the kernels' sums are 32-bit integers.
var int16Format = &format{
	typ: gguf.I16, size: paired.size, blockBytes: paired.blockBytes, inputBytes: paired.inputBytes,
	levels: [simd.LevelCount]*kernels{simd.AVX2: &int16Kernels},
}

// Pack16Bit is PackBF16, except that it rounds to 16-bit integers where those are
// faster. That is about as precise, but it changes weights that were bfloat16 too.
func Pack16Bit(pool *parallel.Pool, t gguf.Type, rows, columns int, read ReadRows) (*Matrix, error) {
	if !simd.HasInt16() || !quantblock.IsFloat(t) || rows <= 0 || columns <= 0 || columns%int16Format.size != 0 {
		return PackBF16(pool, t, rows, columns, read)
	}
	steps := make([]float32, ceilDivide(rows, panel.Rows)*panel.Rows)
	m, err := packAs(pool, int16Format, rows, columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := read(first, count, scratch)
		values, rounded := make([]float32, columns), make([]byte, 2*count*columns)
		for row := 0; row < count && err == nil; row++ {
			err = quantblock.Decode(t, data[row*t.RowBytes(columns):][:t.RowBytes(columns)], values)
			steps[first+row] = simd.Int16Step(simd.Dot(values, values))
			simd.ToInt16(view[int16](rounded)[row*columns:][:columns], values, 1/steps[first+row])
		}
		return rounded, err
	})
	if err == nil {
		m.steps = steps
	}
	return m, err
}

// prepareInt16 is prepare for int16Format, and returns the token's step.
func prepareInt16(dst []byte, x []float32, stride int) float32 {
	step := simd.Int16Step(simd.Dot(x, x))
	for index := range len(x) / int16Format.size {
		simd.ToInt16(view[int16](dst[index*stride:][:int16Format.inputBytes]), x[index*int16Format.size:], 1/step)
	}
	return step
}
