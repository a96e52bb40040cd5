package main

import (
	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// integerKernel multiplies a quantized panel by inputs laid out as [block][token].
// Integer sums are exact, and the float steps after them are the same for every tile.
type integerKernel struct {
	*product
	panel.Layout
	codes          *unpacker
	group          cells // int32 sums of one group
	totals         cells // with group scales, the block's int32 sums; else the float outputs
	operand, spare V
	tokenPairs     []V // for i8mm, or nil
	unit           V   // what D is multiplied by, if the format has a Shift
	// The pass's rows of the current block, in arrays whose items take 1, 2 and 4 bytes.
	bytes, int16s, words R
	input                R
}

func integerProduct(f *File, kind string, t gguf.Type, layout panel.Layout, shape tile, forI8MM bool) string {
	return writeProduct(f, kind, t, shape, func(p *product) {
		k := &integerKernel{
			product: p, Layout: layout, codes: newUnpacker(p.Kernel, layout),
			group: p.cells(), totals: p.cells(), operand: p.Vector(), spare: p.Vector(),
		}
		if forI8MM {
			k.tokenPairs = p.Vectors(shape.tokens / 2)
		}
		if layout.Shift > 0 {
			k.unit = p.Float(layout.Unit())
		}
		k.passes(k.pass)
	})
}

func (k *integerKernel) pass() {
	k.bytes, k.input = k.Integer("weights"), k.Integer("input")
	k.int16s, k.words = k.Offset(k.bytes, k.row, 1), k.Offset(k.bytes, k.row, 2)
	k.AddIndex(k.bytes, k.row, 0)
	k.zero(k.totals)
	block := k.plainBlock
	if k.Groups() > 1 {
		block = k.superBlock
		k.store(k.totals)
	}
	k.Loop(k.Integer("blocks"), 1, func() {
		block()
		k.Advance(k.Bytes, k.bytes, k.int16s, k.words)
		k.Advance(k.tokens*k.InputBytes, k.input)
	})
	if k.Groups() == 1 {
		k.store(k.totals)
	}
}

// outer visits each cell, once load has put its rows' values in the operand.
func (k *integerKernel) outer(load func(vector int), body func(token, vector int)) {
	for vector := range k.vectors {
		load(vector)
		for token := range k.tokens {
			body(token, vector)
		}
	}
}

// halves loads a block's D, times its unit, or its DMin.
func (k *integerKernel) halves(offset int) func(int) {
	widen := FCVTL
	if k.BF16Scale {
		widen = SHLL
	}
	return func(vector int) {
		k.Load(k.operand, 2*Lanes, k.int16s, offset+2*Lanes*vector)
		k.Do(widen, k.operand, k.operand)
		if k.Layout.Shift > 0 {
			k.Do(FMUL, k.operand, k.operand, k.unit)
		}
	}
}

// plainBlock handles a block that is one group and one unit.
func (k *integerKernel) plainBlock() {
	k.groupProduct(k.words, k.input, 0)
	k.loadInputs(8, k.input, k.InputScaleAt, k.InputBytes) // the scale, and the scaled sum
	k.outer(k.halves(0), func(token, vector int) {
		sum := k.group[token][vector]
		k.Do(SCVTF, sum, sum)
		k.ByLane(FMULLane, k.spare, k.operand, k.inputs[token], 0)
		k.Do(FMLA, k.totals[token][vector], sum, k.spare)
	})
	if k.HasMin {
		k.outer(k.halves(k.DMinAt), func(token, vector int) {
			k.ByLane(FMLSLane, k.totals[token][vector], k.operand, k.inputs[token], 1)
		})
	}
}

// superBlock handles a block with group scales, and adds it to out.
func (k *integerKernel) superBlock() {
	groups, scales := panel.Unit/k.Group, k.bytes // in a unit
	if k.Nibbles {
		scales = k.int16s
	}
	codes, scales, input := k.Copy(k.words), k.Copy(scales), k.Copy(k.input)
	k.zero(k.totals)
	k.Repeat(k.Size/panel.Unit, func() {
		for g := range groups {
			k.groupProduct(codes, input, g)
			k.outer(func(vector int) { k.loadScale(scales, g, vector) }, func(token, vector int) {
				k.Do(MLA, k.totals[token][vector], k.group[token][vector], k.operand)
			})
		}
		k.Advance(k.UnitBytes, codes)
		k.Advance(groups*panel.Rows, scales)
		k.Advance(panel.Unit, input)
	})
	k.outer(k.halves(0), func(token, vector int) {
		total := k.totals[token][vector]
		k.Do(SCVTF, total, total)
		k.Do(FMUL, total, total, k.operand)
	})
	if k.HasMin {
		k.minProduct()
		k.outer(k.halves(k.DMinAt), func(token, vector int) {
			mins := k.group[token][vector]
			k.Do(SCVTF, mins, mins)
			k.Do(FMLS, k.totals[token][vector], mins, k.operand)
		})
	}
	k.loadInputs(4, k.input, k.InputScaleAt, k.InputBytes)
	k.eachOutput(func(token, vector int, base R, offset int) {
		k.Load(k.spare, Bytes, base, offset)
		k.ByLane(FMLALane, k.spare, k.totals[token][vector], k.inputs[token], 0)
		k.Store(k.spare, Bytes, base, offset)
	})
}

func (k *integerKernel) loadScale(base R, g, vector int) {
	if k.Nibbles {
		k.loadPaired(base, g, vector, 0, 4)
		return
	}
	k.Load(k.operand, Lanes, base, k.ScalesAt+g*panel.Rows+Lanes*vector)
	k.Do(SXTLBytes, k.operand, k.operand)
	k.Do(SXTLInt16, k.operand, k.operand)
}

// loadPaired loads some bits, from the lowest given, of one group's byte in Mins.
func (k *integerKernel) loadPaired(base R, g, vector, lowest, bits int) {
	k.Load(k.operand, 2*Lanes, base, k.MinAt(g&^1, Lanes*vector))
	k.Do(UXTLBytes, k.operand, k.operand)
	k.Kernel.Shift(k.operand, k.operand, 32, 32-g%2*16-lowest-bits)
	k.Kernel.Shift(k.operand, k.operand, 32, bits-32)
}

// minProduct leaves in group the sum over the block of Mins × input sums.
func (k *integerKernel) minProduct() {
	lowest := 0
	if k.Nibbles {
		lowest = 4
	}
	k.zero(k.group)
	for g := range k.Groups() {
		if g%Lanes == 0 {
			k.loadInputs(2*Lanes, k.input, k.SumsAt+2*g, k.InputBytes)
			for _, sums := range k.inputs {
				k.Do(SXTLInt16, sums, sums)
			}
		}
		k.outer(func(vector int) { k.loadPaired(k.int16s, g, vector, lowest, 8-lowest) }, func(token, vector int) {
			k.ByLane(MLALane, k.group[token][vector], k.operand, k.inputs[token], g%Lanes)
		})
	}
}

// groupProduct leaves in group the sum of level × input over group g of a unit.
func (k *integerKernel) groupProduct(codes, input R, g int) {
	if k.tokenPairs != nil {
		k.matrixGroupProduct(codes, input, g)
		return
	}
	k.zero(k.group)
	for step := g * k.Group / 4; step < (g+1)*k.Group/4; step++ {
		if step%Lanes == 0 {
			k.loadInputs(Bytes, input, 4*step, k.InputBytes)
		}
		load := func(vector int) { k.codes.levels(k.operand, k.spare, step, codes, k.CodesAt+vector*Bytes) }
		k.outer(load, func(token, vector int) {
			k.ByLane(SDOTLane, k.group[token][vector], k.operand, k.inputs[token], step%Lanes)
		})
	}
}
