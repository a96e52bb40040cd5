package quantized

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// weightSettings returns those of each of compressed-tensors' groups of modules.
func (m module) weightSettings() (all []settings) {
	groups := m.settings.object("config_groups")
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		all = append(all, groups.object(name).object("weights"))
	}
	return all
}

// tiles says which scale each weight has: one for a tile of some rows and columns.
type tiles struct {
	scales            *checkpoint.Tensor
	rows, height      int // of one matrix in a stack, and of a tile
	across, perMatrix int // numbers of tiles
}

// tile finds the tiles from the shapes. Where the last is cut short, only the settings can tell their size.
func (m module) tile(p *packed, scales *checkpoint.Tensor) (t tiles, ok bool) {
	if !is(scales, 0, "F32", "F16", "BF16", "U8", "F8_E4M3", "F8_E8M0") || len(p.shape) < 2 {
		return t, false
	}
	count, columns := p.size()
	t = tiles{scales: scales, rows: p.shape[len(p.shape)-2]}
	down, across := scales.Size()
	if len(scales.Shape) < len(p.shape) { // one for each matrix, or for each row
		down, across = down*across, 1
	}
	if down%(count/t.rows) != 0 {
		return t, false
	}
	down /= count / t.rows
	sizes := []any{m.settings["weight_block_size"]}
	for _, s := range m.weightSettings() {
		sizes = append(sizes, s["block_structure"], []any{1.0, s["group_size"]})
	}
	sizes = append(sizes, []any{float64(t.rows / down), float64(columns / across)})
	for _, size := range sizes {
		pair, _ := size.([]any)
		if len(pair) != 2 || whole(pair[0]) < 1 || whole(pair[1]) < 1 {
			continue
		}
		t.height, p.groupSize = whole(pair[0]), whole(pair[1])
		if (t.rows+t.height-1)/t.height == down && (columns+p.groupSize-1)/p.groupSize == across {
			p.groups, p.scaleType, t.across, t.perMatrix = across, scales.DType, across, down*across
			return t, true
		}
	}
	return t, false
}

// first returns the index of a row's first scale.
func (t tiles) first(row int) int { return row/t.rows*t.perMatrix + row%t.rows/t.height*t.across }

// opener returns a packed's open. global, which may be nil, divides the scales.
func (t tiles) opener(
	weight, global *checkpoint.Tensor, codes func(data []byte, index int, r *row),
) func() (func(int, *row), error) {
	return func() (func(int, *row), error) {
		data, dataErr := bytesOf(weight)
		scale, err := scalesOf(t.scales, e8m0)
		divisor := func(int) float32 { return 1 }
		if err == nil && global != nil {
			divisor, err = scalesOf(global, nil)
		}
		return func(index int, r *row) {
			codes(data, index, r)
			for g := range r.scales {
				r.scales[g] = scale(t.first(index)+g) / divisor(0)
			}
		}, cmp.Or(dataErr, err)
	}
}

// readScaled reads a byte for each weight, an integer or a float.
func readScaled(m module) (*packed, error) {
	scales := m.take("_scale_inv")
	if scales == nil { // with both, the second is left over, and is refused
		scales = m.take("_scale")
	}
	return m.scaledBytes(m.take(""), scales, m.take("_zero_point"))
}

func (m module) scaledBytes(weight, scales, zeros *checkpoint.Tensor) (*packed, error) {
	if !is(weight, 0, "I8", "F8_E4M3", "F8_E5M2") {
		return nil, errShapes
	}
	p := &packed{shape: weight.Shape, bits: 8, levels: byteFloats[weight.DType], symmetric: true}
	t, ok := m.tile(p, scales)
	if !ok || zeros != nil && (!is(zeros, 0, weight.DType) || !slices.Equal(zeros.Shape, t.scales.Shape)) {
		return nil, errShapes
	}
	var points []byte
	if zeros != nil {
		points, _ = bytesOf(zeros) // none if it is remote
		p.symmetric = !slices.ContainsFunc(points, isNotZero)
	}
	if p.levels != nil && !p.symmetric {
		return nil, errShapes
	}
	p.open = t.opener(weight, nil, func(data []byte, index int, r *row) {
		copy(r.codes, data[index*len(r.codes):])
		if p.levels != nil {
			return
		}
		for i := range r.codes {
			r.codes[i] ^= 0x80
		}
		for g := range r.zeros {
			r.zeros[g] = 0x80
			if !p.symmetric {
				r.zeros[g] ^= points[t.first(index)+g]
			}
		}
	})
	return p, nil
}

// readPacked reads a bit stream for each row: of integers in words, or of E2M1 in bytes.
func readPacked(m module) (*packed, error) {
	weight, zeros, global := m.take(".weight_packed"), m.take(".weight_zero_point"), m.take(".weight_global_scale")
	if !is(weight, 2, "I32", "U8") || global != nil && !is(global, 0, floatNames...) {
		return nil, errShapes
	}
	p := &packed{order: m.take(".weight_g_idx"), symmetric: zeros == nil}
	shape, rowBytes := m.take(".weight_shape"), weight.Shape[1]
	if weight.DType == "U8" {
		p.levels, p.bits, p.shape = e2m1, 4, []int{weight.Shape[0], 2 * rowBytes}
	} else {
		rowBytes *= 4
		p.shape = []int{weight.Shape[0], m.packedColumns(shape, rowBytes)}
		p.bits = 8 * rowBytes / max(p.shape[1], 1)
	}
	t, ok := m.tile(p, m.take(".weight_scale"))
	if !ok || zeros != nil && (p.levels != nil || t.height != 1 || !is(zeros, 2, "I32") ||
		zeros.Shape[1] != p.groups || 32*zeros.Shape[0] < p.bits*p.shape[0]) {
		return nil, errShapes
	}
	p.microscaled = p.levels != nil && global == nil && (p.scaleType == "U8" || p.scaleType == "F8_E8M0")
	var points []byte
	if zeros != nil {
		points, _ = bytesOf(zeros) // none if it is remote, and then no row is read
	}
	p.open = t.opener(weight, global, func(data []byte, index int, r *row) {
		unpackBits(r.codes, data[index*rowBytes:], 0, p.bits)
		for g := range r.zeros {
			r.zeros[g] = 1 << (p.bits - 1)
			if zeros == nil {
				continue
			}
			// They are packed down each column, so two rows of words hold this one.
			word := index * p.bits / 32
			words := points[4*word*p.groups : min(len(points), 4*(word+2)*p.groups)]
			r.words = append(wordsOf(r.words, words, g, p.groups), 0, 0, 0, 0)
			r.zeros[g] = uint8(binary.LittleEndian.Uint64(r.words) >> (index * p.bits % 32) & (1<<p.bits - 1))
		}
	})
	return p, nil
}

// packedColumns returns the length of a packed row, or 0.
func (m module) packedColumns(shape *checkpoint.Tensor, rowBytes int) int {
	if !is(shape, 1, "I64", "I32") || shape.Shape[0] != 2 {
		return 0
	}
	if all := m.weightSettings(); shape.Data == nil && len(all) == 1 { // it saves a request for each matrix
		return 8 * rowBytes / max(whole(all[0]["num_bits"]), 1)
	}
	data, err := shape.Rows(0, 1, nil)
	if err != nil {
		return 0
	}
	return int(binary.LittleEndian.Uint32(data[len(data)/2:]) & (1<<31 - 1))
}
