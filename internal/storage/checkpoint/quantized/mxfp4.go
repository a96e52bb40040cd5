package quantized

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// readMXFP4 reads gpt-oss's experts. NAME_blocks is [..., rows, groups, 16] with two codes in a byte,
// and NAME_scales is [..., rows, groups].
//
// The weight is called NAME.weight, and has a row for each output. A checkpoint in floats has NAME, with
// a row for each input. The names must differ, since a square matrix would not show which way it lies.
func readMXFP4(m module) (*packed, error) {
	codes, scales := m.take("_blocks"), m.take("_scales")
	if !is(scales, 0, "U8", "F8_E8M0") || len(scales.Shape) < 2 || !is(codes, 0, "U8") ||
		!slices.Equal(codes.Shape, append(slices.Clone(scales.Shape), microscaledGroup/2)) {
		return nil, errShapes
	}
	return microscaled(codes, scales), nil
}

const microscaledGroup = 32

// microscaled returns the weight of some E2M1 codes, two in a byte, and their E8M0 scales.
func microscaled(codes, scales *checkpoint.Tensor) *packed {
	const groupSize = microscaledGroup
	_, groups := scales.Size()
	p := &packed{
		shape: append(slices.Clone(scales.Shape[:len(scales.Shape)-1]), groups*groupSize),
		bits:  4, levels: e2m1, groups: groups, groupSize: groupSize, scaleType: scales.DType, microscaled: true,
	}
	p.open = func() (func(int, *row), error) {
		data, dataErr := bytesOf(codes)
		scale, err := scalesOf(scales, e8m0)
		return func(index int, r *row) {
			unpackBits(r.codes, data[index*groups*groupSize/2:], 0, p.bits)
			for g := range groups {
				r.scales[g] = scale(index*groups + g)
			}
		}, cmp.Or(dataErr, err)
	}
	return p
}
