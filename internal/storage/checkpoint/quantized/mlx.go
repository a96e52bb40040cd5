package quantized

import (
	"cmp"
	"fmt"
	"slices"
)

// readMLX reads a bit stream for each row. The settings may have an object for the module.
func readMLX(m module) (*packed, error) {
	weight, scales, biases := m.take(".weight"), m.take(".scales"), m.take(".biases")
	s := m.settings
	if own := s.object(m.prefix); own != nil {
		s = own
	}
	if !is(weight, 0, "U32") || !is(scales, len(weight.Shape), "F32", "F16", "BF16", "U8") || len(weight.Shape) < 2 {
		return nil, errShapes
	}
	count, words := weight.Size()
	scaleRows, groups := scales.Size()
	p := &packed{groups: groups, groupSize: whole(s["group_size"]), bits: whole(s["bits"]), scaleType: scales.DType}
	scaleCodes := e8m0
	switch mode := cmp.Or(s.text("mode"), "affine"); mode {
	case "affine":
		p.biased = true
	case "mxfp4":
		p.levels, p.bits, p.groupSize, p.microscaled = e2m1, 4, 32, true
	case "nvfp4":
		p.levels, p.bits, p.groupSize, scaleCodes = e2m1, 4, 16, e4m3
	case "mxfp8":
		p.levels, p.bits, p.groupSize = e4m3, 8, 32
	default:
		return nil, fmt.Errorf("have the mode %.40q, where zq reads affine, mxfp4, nvfp4 and mxfp8", mode)
	}
	if scaleRows != count || p.bits < 1 || words*32%p.bits != 0 || p.biased != (scales.DType != "U8") ||
		p.biased != (is(biases, 0, floatNames...) && slices.Equal(biases.Shape, scales.Shape)) {
		return nil, errShapes
	}
	p.shape = append(slices.Clone(weight.Shape[:len(weight.Shape)-1]), words*32/p.bits)
	p.open = func() (func(int, *row), error) {
		data, dataErr := bytesOf(weight)
		scale, err := scalesOf(scales, scaleCodes)
		bias := func(int) float32 { return 0 }
		if err == nil && p.biased {
			bias, err = scalesOf(biases, nil)
		}
		return func(index int, r *row) {
			unpackBits(r.codes, data[4*index*words:], 0, p.bits)
			for g := range groups {
				r.scales[g], r.biases[g] = scale(index*groups+g), bias(index*groups+g)
			}
		}, cmp.Or(dataErr, err)
	}
	return p, nil
}
