package main

import (
	"math"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// integerKernel multiplies a quantized panel by inputs laid out as [block][token].
// Integer sums are exact, and the float steps after them are the same for every
// tile and level, so all variants give the same bits.
type integerKernel struct {
	*product
	panel.Layout
	codes  *unpacker
	group  cells // int32 sums of one group
	totals cells // with group scales, the block's int32 sums; else the float outputs
	int16s cells // AVX2 only: int16 sums not yet added to group
	spare  []reg.VecPhysical
	first  int  // token, in a team's view
	cached bool // the panel was just widened, so needs no prefetch
}

// teamTokens is how many tokens take a group together, in a tile too large to have
// two registers for each cell.
const teamTokens = 4

func integerProduct(level Level, t gguf.Type, layout panel.Layout, shape tile, wide bool) string {
	kind := "product"
	if wide {
		kind, layout = "productWide", layout.Wide()
	}
	k := &integerKernel{product: beginProduct(level, kind, t, shape), Layout: layout, cached: wide}
	k.totals, k.spare = k.cells(), []reg.VecPhysical{k.Vector(), k.broadcast}
	if !isLean(level, layout) { // else the second is never needed beside an input
		k.spare[1] = k.Vector()
	}
	team := *k.product
	if shape.tokens%teamTokens == 0 {
		team.tokens = teamTokens
	}
	k.group = team.cells()
	if k.staysInt16() {
		k.int16s = k.group
	} else if isLean(level, layout) { // each is added to group at once
		k.int16s = slices.Repeat(cells{slices.Repeat(k.spare[:1], shape.vectors)}, team.tokens)
	} else if level == AVX2 {
		k.int16s = team.cells()
	}
	k.codes = newUnpacker(k.Kernel, layout, shape.vectors)
	k.passes(func() {
		k.totals.zero()
		if k.Groups() > 1 {
			k.store(k.totals)
		}
		k.Loop(Integer("blocks"), 1, func() {
			if !k.cached {
				k.prefetch(k.weights, 0, k.CodesAt)
			}
			if k.Groups() > 1 {
				k.superBlock()
			} else {
				k.eachTeam((*integerKernel).plainBlock)
			}
			Advance(layout.Bytes, k.weights)
			Advance(k.tokens*k.InputBytes, k.input)
		})
		if k.Groups() == 1 {
			k.store(k.totals)
		}
	})
	return k.name
}

// eachTeam calls body with views of the kernel that have only as many tokens as group does.
func (k *integerKernel) eachTeam(body func(team *integerKernel)) {
	for first := 0; first < k.tokens; first += len(k.group) {
		team, p := *k, *k.product
		p.tokens = len(k.group)
		team.product, team.first, team.totals, team.cached = &p, first, k.totals[first:], k.cached || first > 0
		body(&team)
	}
}

// inputs addresses the same offset in each token's input block.
func (k *integerKernel) inputs(base reg.Register, offset int) func(token int) Mem {
	return func(token int) Mem { return At(base, (k.first+token)*k.InputBytes+offset) }
}

// halves loads a block's D, times its unit, or its DMin.
func (k *integerKernel) halves(offset int) func(int, reg.VecPhysical) {
	load := VCVTPH2PS
	if k.BF16Scale {
		load = LoadBF16
	}
	return func(vector int, dst reg.VecPhysical) {
		load(k.rows(k.weights, offset, 2, vector), dst)
		if k.Shift > 0 {
			VMULPS(Float(k.Unit()), dst, dst)
		}
	}
}

// plainBlock handles a block that is one group and one unit.
func (k *integerKernel) plainBlock() {
	k.groupProduct(k.weights, k.input, k.input, 0)
	k.outer(k.halves(0), k.inputs(k.input, k.InputScaleAt), func(token, vector int, d, scale reg.VecPhysical) {
		sum := k.group[token][vector]
		if k.staysInt16() {
			VPMADDWD(Words(0x00010001), sum, sum)
		}
		VCVTDQ2PS(sum, sum)
		VMULPS(d, scale, k.spare[0])
		VFMADD231PS(sum, k.spare[0], k.totals[token][vector])
	})
	if k.HasMin {
		k.outer(k.halves(k.DMinAt), k.inputs(k.input, k.SumsAt), func(token, vector int, dMin, sum reg.VecPhysical) {
			VFNMADD231PS(dMin, sum, k.totals[token][vector])
		})
	}
}

// superBlock handles a block with group scales, and adds it to out.
func (k *integerKernel) superBlock() {
	groups := panel.Unit / k.Group // in a unit
	codes, scales, input, sums := Copy(k.weights), Copy(k.weights), Copy(k.input), Copy(k.input)
	k.totals.zero()
	k.Repeat(k.Size/panel.Unit, func() {
		for g := range groups {
			k.eachTeam(func(team *integerKernel) {
				team.groupProduct(codes, input, sums, g)
				team.addScaled(scales, g)
			})
		}
		Advance(k.UnitBytes, codes)
		Advance(groups*panel.Rows, scales)
		Advance(panel.Unit, input)
		Advance(4*groups, sums)
	})
	k.eachTeam((*integerKernel).toFloats)
	k.eachOutput(func(token, vector int, at Mem) {
		if vector == 0 {
			VBROADCASTSS(k.inputs(k.input, k.InputScaleAt)(token), k.broadcast)
		}
		VFMADD213PS(at, k.broadcast, k.totals[token][vector])
		VMOVUPS(k.totals[token][vector], at)
	})
}

// depth is how many steps an int16 can add up.
func (k *integerKernel) depth() int {
	if k.staysInt16() {
		return k.Group / 4
	}
	return max(1, min(k.Group/4, math.MaxInt16/(2*127*k.Largest)))
}

// staysInt16 reports whether a group's sums stay in int16, so that one product both scales and widens them.
// They start from the offsets and may wrap round on the way, so only the true sums of levels must fit.
func staysInt16(level Level, l panel.Layout) bool {
	return level == AVX2 && 2*127*max(l.Bias, l.Largest-l.Bias)*l.Group/4 <= math.MaxInt16
}

// isLean reports whether a cell needs no register for its int16 sums, and the codes none for their signs.
func isLean(level Level, l panel.Layout) bool {
	return staysInt16(level, l) || level == AVX2 && l.Largest <= math.MaxInt8 && 4*127*l.Largest > math.MaxInt16
}

func (k *integerKernel) staysInt16() bool { return staysInt16(k.Level, k.Layout) }

// addScaled adds the sums of a unit's group g, times its scale, to the totals.
func (k *integerKernel) addScaled(scales reg.Register, g int) {
	for vector := range k.vectors {
		k.loadScale(scales, g, vector, k.spare[0])
		if k.staysInt16() {
			VPSLLD(U8(16), k.spare[0], k.spare[1])
			VPBLENDW(U8(0xaa), k.spare[1], k.spare[0], k.spare[0])
		}
		for token := range k.tokens {
			sum, total := k.group[token][vector], k.totals[token][vector]
			if k.staysInt16() {
				VPMADDWD(k.spare[0], k.int16s[token][vector], sum)
			} else {
				VPMULLD(k.spare[0], sum, sum)
			}
			VPADDD(sum, total, total)
		}
	}
}

// toFloats takes a block's totals through D, and takes off its minimums.
func (k *integerKernel) toFloats() {
	if k.HasMin {
		k.minProduct()
	}
	d, dMin := k.spare[0], k.spare[1]
	for vector := range k.vectors {
		k.halves(0)(vector, d)
		if k.HasMin {
			k.halves(k.DMinAt)(vector, dMin)
		}
		for token := range k.tokens {
			total, mins := k.totals[token][vector], k.group[token][vector]
			VCVTDQ2PS(total, total)
			VMULPS(d, total, total)
			if k.HasMin {
				VCVTDQ2PS(mins, mins)
				VFNMADD231PS(dMin, mins, total)
			}
		}
	}
}

func (k *integerKernel) loadScale(base reg.Register, g, vector int, dst reg.VecPhysical) {
	if !k.Nibbles {
		VPMOVSXBD(k.rows(base, k.ScalesAt+g*panel.Rows, 1, vector), dst)
		return
	}
	VPMOVZXBW(k.rows(base, k.MinsAt, 2, vector), dst)
	if g == 1 {
		VPSRLD(U8(16), dst, dst)
	}
	VANDPS(Words(15), dst, dst)
}

// minProduct leaves in group the sum over the block of Mins × input sums.
func (k *integerKernel) minProduct() {
	k.group.zero()
	for pair := range k.Groups() / 2 {
		k.outer(func(vector int, dst reg.VecPhysical) {
			VPMOVZXBW(k.rows(k.weights, k.MinsAt+pair*2*panel.Rows, 2, vector), dst)
			if k.Nibbles {
				VPSRLW(U8(4), dst, dst)
			}
		}, k.inputs(k.input, k.SumsAt+4*pair), func(token, vector int, mins, sums reg.VecPhysical) {
			if total := k.group[token][vector]; k.Level == AVX512 {
				VPDPWSSD(sums, mins, total)
			} else {
				VPMADDWD(sums, mins, k.spare[0])
				VPADDD(k.spare[0], total, total)
			}
		})
	}
}

// groupProduct leaves in group the sum of level × input over group g of a unit.
func (k *integerKernel) groupProduct(codes, input, sums reg.Register, g int) {
	// AVX2's byte product saturates on 8-bit codes, so it takes them with their
	// signs moved to the input, and needs no offset.
	signed := k.Level == AVX2 && k.Largest > math.MaxInt8
	if k.Sums == panel.Offsets && !signed {
		k.eachCell(func(token, vector int) {
			VPBROADCASTD(k.inputs(sums, k.SumsAt+4*g)(token), k.group[token][vector])
		})
	} else if !k.staysInt16() {
		k.group.zero()
	}
	steps, depth := k.Group/4, k.depth()
	all := k.Fields()
	for i, fields := range all[g*steps:][:steps] {
		if step := g*steps + i; !k.cached {
			first, end := k.UnitBytes*step/panel.Steps&^63, k.UnitBytes*(step+1)/panel.Steps&^63
			k.prefetch(codes, k.CodesAt+first, end-first)
		}
		k.outer(func(vector int, dst reg.VecPhysical) {
			k.codes.unpack(fields, vector, k.rows(codes, k.CodesAt, 4, vector), dst, k.spare[0])
			if signed {
				VPXOR(Words(0x80808080), dst, dst)
				VPABSB(dst, k.spare[1])
			}
		}, k.inputs(input, 4*(g*steps+i)), func(token, vector int, weights, x reg.VecPhysical) {
			sum := k.group[token][vector]
			if k.Level == AVX512 {
				VPDPBUSD(x, weights, sum)
				return
			}
			if signed {
				VPSIGNB(weights, x, k.spare[0])
				weights, x = k.spare[1], k.spare[0]
			}
			short := k.int16s[token][vector]
			if i%depth == 0 && (!k.staysInt16() || k.Sums != panel.Offsets) {
				VPMADDUBSW(x, weights, short)
			} else {
				VPMADDUBSW(x, weights, k.spare[0])
				VPADDW(k.spare[0], short, short)
			}
			if !k.staysInt16() && ((i+1)%depth == 0 || i+1 == steps) {
				VPMADDWD(Words(0x00010001), short, short)
				VPADDD(short, sum, sum)
			}
		})
	}
}
