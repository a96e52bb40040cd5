package quantized

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// The ends of the names that mark a weight as bitsandbytes'.
const (
	nf4State  = ".quant_state.bitsandbytes__nf4"
	fp4State  = ".quant_state.bitsandbytes__fp4"
	int8Scale = ".SCB"
)

// maxStateBytes limits a quant_state, which holds a few short fields.
const maxStateBytes = 1 << 12

// quantState is the JSON that bitsandbytes stores, as a tensor of bytes, beside each 4-bit weight.
type quantState struct {
	Shape           []int   `json:"shape"`
	DType           string  `json:"dtype"`
	BlockSize       int     `json:"blocksize"`
	NestedBlockSize int     `json:"nested_blocksize"`
	NestedOffset    float32 `json:"nested_offset"`
}

var stateTypes = map[string]gguf.Type{"float32": gguf.F32, "float16": gguf.F16, "bfloat16": gguf.BF16}

// fourBit is an NF4 or FP4 weight. A value is levels[code] × absmax, and a block of values shares
// one absmax. The blocks run through the flattened weight, so one may span rows. With double
// quantization, the absmax values are 8-bit codes in blocks of their own, less an offset.
type fourBit struct {
	quantState
	codes, levels, absmax      *checkpoint.Tensor
	nestedLevels, nestedAbsmax *checkpoint.Tensor
}

// readFourBit reads a module whose prefix is the name of its weight.
func readFourBit(m module) (Weight, error) {
	state := m.take(nf4State)
	if state == nil {
		state = m.take(fp4State)
	}
	if !is(state, 1, "U8") || state.Shape[0] > maxStateBytes {
		return Weight{}, errShapes
	}
	text, err := state.Rows(0, 1, nil)
	if err != nil {
		return Weight{}, fmt.Errorf("cannot be read (%w)", err)
	}
	w := &fourBit{
		codes:        m.take(""),
		levels:       m.take(".quant_map"),
		absmax:       m.take(".absmax"),
		nestedLevels: m.take(".nested_quant_map"),
		nestedAbsmax: m.take(".nested_absmax"),
	}
	if err := json.Unmarshal(text, &w.quantState); err != nil {
		return Weight{}, fmt.Errorf("have a damaged quant_state (%w)", err)
	}
	if _, known := stateTypes[w.DType]; !known || !w.fits() {
		return Weight{}, errShapes
	}
	return Weight{Shape: w.Shape, Open: w.matrix}, nil
}

// fits reports whether the tensors have the sizes that the state calls for.
func (w *fourBit) fits() bool {
	// The codes are bytes, but quant_storage may have them saved as values of any type.
	if w.codes == nil || !is(w.codes, 0, w.codes.DType) || len(w.Shape) < 2 || w.BlockSize < 1 {
		return false
	}
	elements := 1
	for _, length := range w.Shape {
		if length < 1 || length > math.MaxInt/8/elements {
			return false
		}
		elements *= length
	}
	size := w.codes.ValueBytes()
	if size == 0 || count(w.codes) != blocks(blocks(elements, 2), size) || !isVector(w.levels, 16, floatNames...) {
		return false
	}
	scales := blocks(elements, w.BlockSize)
	if w.NestedBlockSize == 0 && w.nestedAbsmax == nil && w.nestedLevels == nil {
		return isVector(w.absmax, scales, floatNames...)
	}
	return w.NestedBlockSize > 0 && isVector(w.absmax, scales, "U8") && isVector(w.nestedLevels, 256, floatNames...) &&
		isVector(w.nestedAbsmax, blocks(scales, w.NestedBlockSize), floatNames...)
}

// scales returns a reader of each block's absmax.
func (w *fourBit) scales() (func(block int) float32, error) {
	if w.nestedAbsmax == nil {
		return scalesOf(w.absmax, nil)
	}
	levels, err := valuesOf(w.nestedLevels)
	if err != nil {
		return nil, err
	}
	level, err := scalesOf(w.absmax, levels)
	if err != nil {
		return nil, err
	}
	absmax, err := scalesOf(w.nestedAbsmax, nil)
	return func(block int) float32 {
		return float32(level(block)*absmax(block/w.NestedBlockSize)) + w.NestedOffset
	}, err
}

// open returns a function that fills dst with the products, from a value of the flattened weight on.
func (w *fourBit) open() (func(first int, dst []float32), error) {
	codes, err := bytesOf(w.codes)
	if err != nil {
		return nil, err
	}
	levels, err := valuesOf(w.levels)
	if err != nil {
		return nil, err
	}
	scaleOf, err := w.scales()
	return func(first int, dst []float32) {
		for len(dst) > 0 {
			scale := scaleOf(first / w.BlockSize)
			run := min(len(dst), w.BlockSize-first%w.BlockSize)
			for i := range run {
				at := first + i
				code := codes[at/2] >> (4 - 4*(at&1)) & 15 // the first of a pair is in the high half
				dst[i] = levels[code] * scale
			}
			first, dst = first+run, dst[run:]
		}
	}, err
}

var errBeyondType = errors.New("its scales give values that its own type cannot hold: " +
	"the checkpoint is damaged, so fetch it again")

// matrix rounds the products to the type that the weight had, as bitsandbytes does: those are the
// values that the model computed with, and that any adapter was trained on.
func (w *fourBit) matrix() (lazytensor.Matrix, error) {
	fill, unreadable := w.open()
	if unreadable != nil && !errors.Is(unreadable, checkpoint.ErrRemote) {
		return lazytensor.Matrix{}, unreadable
	}
	height, columns := (&checkpoint.Tensor{Shape: w.Shape}).Size()
	original := stateTypes[w.DType]
	kept := original
	if original == gguf.F32 {
		kept = gguf.F16
	}
	return lazytensor.New(kept, height, columns, nil, func(first, count int, dst []float32, scratch *[]byte) error {
		if unreadable != nil {
			return unreadable
		}
		fill(first*columns, dst)
		if original == gguf.F32 {
			return nil
		}
		rounded := lazytensor.Grow(scratch, count*original.RowBytes(columns))
		if err := quantblock.Encode(original, dst, columns, nil, rounded); err != nil {
			return errBeyondType
		}
		return quantblock.Decode(original, rounded, dst)
	}), nil
}

// readInt8 reads an LLM.int8() weight: a signed byte for each value, and each row's absmax.
func readInt8(m module) (*packed, error) {
	weight, absmax, format := m.take(".weight"), m.take(int8Scale), m.take(".weight_format")
	if !is(weight, 2, "I8") || !isVector(absmax, weight.Shape[0], floatNames...) {
		return nil, errShapes
	}
	if format != nil && slices.ContainsFunc(format.Data, isNotZero) {
		return nil, errors.New("are in a GPU's tiled weight_format, which only bitsandbytes before 0.45 reads")
	}
	columns := weight.Shape[1]
	p := &packed{shape: weight.Shape, bits: 8, groups: 1, groupSize: columns, symmetric: true, scaleType: absmax.DType}
	p.open = func() (func(int, *row), error) {
		data, err := bytesOf(weight)
		if err != nil {
			return nil, err
		}
		absmaxOf, err := scalesOf(absmax, nil)
		return func(index int, r *row) {
			for i, code := range data[index*columns:][:columns] {
				r.codes[i] = code ^ 0x80
			}
			r.zeros[0], r.scales[0] = 0x80, absmaxOf(index)/127
		}, err
	}
	return p, nil
}
