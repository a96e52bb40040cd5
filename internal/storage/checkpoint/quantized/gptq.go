package quantized

import (
	"cmp"

	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// columnMajor is the tensors of GPTQ and AWQ, which hold the transpose: scales are
// [groups][outputs], and the zero points likewise, packed along the outputs.
type columnMajor struct {
	packed
	weight, zeros, scales *checkpoint.Tensor
	outputs               int
}

func readColumnMajor(m module) (*columnMajor, error) {
	c := &columnMajor{weight: m.take(".qweight"), zeros: m.take(".qzeros"), scales: m.take(".scales")}
	if !is(c.weight, 2, "I32") || !is(c.zeros, 2, "I32") || !is(c.scales, 2, floatNames...) {
		return nil, errShapes
	}
	c.groups, c.outputs = c.scales.Size()
	c.bits, c.scaleType = c.zeros.Shape[1]*32/c.outputs, c.scales.DType
	if c.zeros.Shape[0] != c.groups || c.bits < 1 || c.bits > 8 || c.zeros.Shape[1]*32 != c.bits*c.outputs {
		return nil, errShapes
	}
	return c, nil
}

// finish takes how to fill a row's codes, and the place of an output among those packed along the outputs.
func (c *columnMajor) finish(
	m module, inputs int, codes func(data []byte, output int, r *row), place func(output int) int,
) *packed {
	c.shape, c.groupSize = []int{c.outputs, inputs}, whole(m.settings["group_size"])
	if c.groupSize == 0 || (inputs+c.groupSize-1)/c.groupSize != c.groups { // the module has settings of its own
		c.groupSize = inputs / c.groups
	}
	c.symmetric = m.settings["sym"] == true
	if zeros, err := bytesOf(c.zeros); err == nil {
		c.symmetric = allZerosAre(zeros, c.bits, 1<<(c.bits-1)-m.zeroOffset)
	}
	c.open = func() (func(int, *row), error) {
		data, dataErr := bytesOf(c.weight)
		zeros, zerosErr := bytesOf(c.zeros)
		scale, err := scalesOf(c.scales, nil)
		return func(output int, r *row) {
			codes(data, output, r)
			for g := range c.groups {
				unpackBits(r.zeros[g:g+1], zeros, g*c.outputs+place(output), c.bits)
				r.zeros[g], r.scales[g] = uint8((int(r.zeros[g])+m.zeroOffset)&(1<<c.bits-1)), scale(g*c.outputs+output)
			}
		}, cmp.Or(dataErr, zerosErr, err)
	}
	return &c.packed
}

// readGPTQ reads codes that are packed along the inputs, a column of words for each output.
func readGPTQ(m module) (*packed, error) {
	c, err := readColumnMajor(m)
	if err != nil || c.weight.Shape[1] != c.outputs {
		return nil, errShapes
	}
	c.order = m.take(".g_idx")
	return c.finish(m, c.weight.Shape[0]*32/c.bits, func(data []byte, output int, r *row) {
		r.words = wordsOf(r.words, data, output, c.outputs)
		unpackBits(r.codes, r.words, 0, c.bits)
	}, func(output int) int { return output }), nil
}

// readAWQ reads codes that are packed along the outputs: from a word's lowest bits, its
// even outputs and then its odd ones.
func readAWQ(m module) (*packed, error) {
	c, err := readColumnMajor(m)
	if err != nil || c.bits != 4 || c.weight.Shape[1] != c.zeros.Shape[1] {
		return nil, errShapes
	}
	place := func(output int) int { return output&^7 + output%8/2 + output%2*4 }
	return c.finish(m, c.weight.Shape[0], func(data []byte, output int, r *row) {
		at, shift := place(output)/2, place(output)%2*4
		for input := range r.codes {
			r.codes[input] = data[input*c.outputs/2+at] >> shift & 15
		}
	}, place), nil
}
