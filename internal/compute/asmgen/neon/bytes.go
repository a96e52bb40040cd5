package main

import (
	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// unpacker turns a layout's codes into signed levels, which is what the dot product
// takes. So, unlike the x86 kernels, these need no sums of the input for the bias.
type unpacker struct {
	*Kernel
	layout      panel.Layout
	masks       map[uint32]V
	table, bias V // only one is used
}

func newUnpacker(k *Kernel, layout panel.Layout) *unpacker {
	u := &unpacker{Kernel: k, layout: layout, masks: map[uint32]V{}}
	for _, field := range layout.Fields()[0] {
		if field.Bits < 8 {
			u.masks[field.Mask] = k.Words(field.Mask)
		}
	}
	if layout.Table != nil {
		var words [4]uint32
		for code, value := range layout.Table {
			words[code/4] |= uint32(value-byte(layout.Bias)) << (code % 4 * 8)
		}
		u.table = k.Words(words[:]...)
	} else if layout.Bias != 0 {
		u.bias = k.Words(uint32(layout.Bias) * 0x01010101)
	}
	return u
}

// levels assembles one step's levels in dst, from the unit at the given address.
func (u *unpacker) levels(dst, spare V, step int, base R, offset int) {
	for i, field := range u.layout.Fields()[step] {
		part := spare
		if i == 0 {
			part = dst
		}
		u.Load(part, Bytes, base, offset+field.Offset)
		u.Shift(part, part, 8, field.Place-field.Shift)
		if field.Place > 0 || field.Shift+field.Bits < 8 { // else the shift has cleared the rest
			u.Do(AND, part, part, u.masks[field.Mask])
		}
		if i > 0 {
			u.Do(ORR, dst, dst, part)
		}
	}
	if u.layout.Table != nil {
		u.Do(TBL, dst, u.table, dst)
	} else if u.layout.Bias != 0 {
		u.Do(SUBBytes, dst, dst, u.bias)
	}
}

// widener copies blocks from a layout to its Wide form, with signed levels for codes.
func widener(f *File, kind string, t gguf.Type, layout panel.Layout, forI8MM bool) string {
	return f.Function(kind+listing.Title(t), "(dst, src *byte, blocks int)", func(k *Kernel) {
		dst, src, codes, v, spare := k.Integer("dst"), k.Integer("src"), newUnpacker(k, layout), k.Vector(), k.Vector()
		levels := k.Vectors(2)
		k.Loop(k.Integer("blocks"), 1, func() {
			k.Repeat(layout.CodesAt/Bytes, func() {
				k.Load(v, Bytes, src, 0)
				k.Store(v, Bytes, dst, 0)
				k.Advance(Bytes, src, dst)
			})
			k.Repeat(layout.Size/panel.Unit, func() {
				k.Repeat(panel.VectorBytes/Bytes, func() {
					for step := 0; step < panel.Steps; step += len(levels) {
						for i, v := range levels {
							codes.levels(v, spare, step+i, src, 0)
						}
						if forI8MM {
							pairSteps(k, levels, spare)
						}
						for i, v := range levels {
							k.Store(v, Bytes, dst, (step+i)*panel.VectorBytes)
						}
					}
					k.Advance(Bytes, src, dst)
				})
				k.Advance(layout.UnitBytes-panel.VectorBytes, src)
				k.Advance(layout.Wide().UnitBytes-panel.VectorBytes, dst)
			})
		})
	})
}

const quantizeSignature = "(dst *byte, x *float32, blocks, stride int)"

// quantizer rounds one token's input to a layout's input blocks, stride bytes apart.
func quantizer(f *File, t gguf.Type, layout panel.Layout) string {
	return f.Function("quantize"+listing.Title(t), quantizeSignature, func(k *Kernel) {
		dst, x, stride := k.Integer("dst"), k.Integer("x"), k.Integer("stride")
		least, top, ones := k.Float(panel.LeastInput), k.Float(127), k.Words(0x01010101)
		largest, scale, inverse, sum, v := k.Vector(), k.Vector(), k.Vector(), k.Vector(), k.Vectors(4)
		k.Loop(k.Integer("blocks"), 1, func() {
			k.Move(largest, least)
			ahead := k.Copy(x)
			k.Repeat(layout.Size/Bytes, func() {
				for i := range v { // compared as integers, a NaN is the largest, and so reaches the output
					k.Load(v[i], Bytes, ahead, i*Bytes)
					k.Do(FABS, v[i], v[i])
					k.Do(SMAX, largest, largest, v[i])
				}
				k.Advance(4*Bytes, ahead)
			})
			k.Do(SMAXV, largest, largest)
			k.Spread(largest, largest)
			k.Do(FDIV, scale, largest, top)
			k.Do(FDIV, inverse, top, largest)
			k.Store(scale, 4, dst, layout.InputScaleAt)

			codes, sums := k.Copy(dst), k.Copy(dst)
			k.Repeat(layout.Groups(), func() {
				k.Zero(sum)
				for range layout.Group / Bytes {
					roundSixteen(k, v, x, inverse)
					k.Store(v[0], Bytes, codes, 0)
					k.Do(SDOT, sum, v[0], ones)
					k.Advance(4*Bytes, x)
					k.Advance(Bytes, codes)
				}
				k.Do(ADDV, sum, sum)
				switch layout.Sums {
				case panel.Int16Sums:
					k.Store(sum, 2, sums, layout.SumsAt)
					k.Advance(2, sums)
				case panel.ScaledSum:
					k.Do(SCVTF, sum, sum)
					k.Do(FMUL, sum, sum, scale)
					k.Store(sum, 4, sums, layout.SumsAt)
				case panel.Offsets: // see unpacker
				}
			})
			k.AddIndex(dst, stride, 0)
		})
	})
}

// roundSixteen leaves in v[0] the bytes nearest to 16 floats times a factor.
func roundSixteen(k *Kernel, v []V, x R, factor V) {
	for i := range v {
		k.Load(v[i], Bytes, x, i*Bytes)
		k.Do(FMUL, v[i], v[i], factor)
		k.Do(FCVTNS, v[i], v[i])
	}
	for _, i := range []int{0, 2} {
		k.Do(SQXTNInt16, v[i], v[i])
		k.Do(SQXTNInt16.High(), v[i], v[i+1])
	}
	k.Do(SQXTNBytes, v[0], v[0])
	k.Do(SQXTNBytes.High(), v[0], v[2])
}
