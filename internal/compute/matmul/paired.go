package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// paired is laid out as F32 is, but each word holds two columns in bfloat16.
var paired = &format{
	typ: gguf.BF16, size: 2 * panel.Unit, blockBytes: 4 * panel.Rows * panel.Unit, inputBytes: 4 * panel.Unit,
	levels: [simd.LevelCount]*kernels{simd.AVX512: &pairedKernels, simd.NEON: &pairedKernels},
}

// PackBF16 is Pack, except that a float matrix and its inputs are rounded to bfloat16
// where the processor multiplies those twice as fast.
func PackBF16(pool *parallel.Pool, t gguf.Type, rows, columns int, read ReadRows) (*Matrix, error) {
	if !simd.HasPairs() || !quantblock.IsFloat(t) || rows <= 0 || columns <= 0 || columns%paired.size != 0 {
		return Pack(pool, t, rows, columns, read)
	}
	return packAs(pool, paired, rows, columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := read(first, count, scratch)
		if err != nil || t == gguf.BF16 {
			return data, err
		}
		values, rounded := make([]float32, columns), make([]byte, 2*count*columns)
		for row := 0; row < count && err == nil; row++ {
			err = quantblock.Decode(t, data[row*t.RowBytes(columns):][:t.RowBytes(columns)], values)
			paired.prepare(rounded[2*row*columns:], values, columns/paired.size, paired.inputBytes)
		}
		return rounded, err
	})
}
