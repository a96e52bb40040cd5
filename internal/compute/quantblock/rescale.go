package quantblock

import (
	"encoding/binary"

	"github.com/zenlm/zq/internal/compute/simd"
)

// A block's half-precision scales can be trained while its integers stay. It has one factor on all its
// values, and if it has minimums a second factor on those alone.

// Factors returns how many factors a block has. It is 0 for a format whose scale is too coarse or scattered.
func (f *Format) Factors() int {
	switch {
	case f.d == elsewhere || f.BF16Scale || f.isDelta() || f.Type.BlockSize() != f.Size:
		return 0
	case f.HasMin:
		return 2
	}
	return 1
}

// Rescale multiplies the block at the start of data by 1 + changes[0], and its minimums by 1 + changes[1] besides.
func (f *Format) Rescale(data []byte, changes []float32) {
	scaleHalf(data[f.d:], 1+changes[0])
	if f.HasMin {
		scaleHalf(data[f.dMin:], (1+changes[0])*(1+changes[1]))
	}
}

func scaleHalf(data []byte, factor float32) {
	v := simd.FromHalf(binary.LittleEndian.Uint16(data)) * factor
	binary.LittleEndian.PutUint16(data, simd.ToHalf(min(max(v, -simd.MaxHalf), simd.MaxHalf)))
}

// AddSlopes adds to slopes the gradient at each of a block's factors, given that at its values.
func (f *Format) AddSlopes(b *Block, gradient, slopes []float32) {
	d, dMin := f.Step(b.D), simd.FromHalf(b.DMin)
	for g := range f.Groups() {
		own, codes := gradient[g*f.Group:][:f.Group], b.Codes[g*f.Group:][:f.Group]
		var even, odd float32
		for i := 0; i < len(own); i += 2 {
			even += own[i] * f.values[codes[i]]
			odd += own[i+1] * f.values[codes[i+1]]
		}
		slopes[0] += d * float32(b.Scales[g]) * (even + odd)
		if f.HasMin {
			shift := -dMin * float32(b.Mins[g]) * simd.Sum(own)
			slopes[0] += shift
			slopes[1] += shift
		}
	}
}
