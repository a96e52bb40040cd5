package main

import (
	"math/bits"
	"slices"
	"strconv"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/asmgen/stock"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// An IQ2_XXS block is D, and then two 32-bit words for each unit. The first has an entry's number for each of the four
// cells. The second has seven signs for each, and the scale.
const (
	wordsAt    = 2
	signBits   = 7
	scaleShift = 4 * signBits
)

// permuter decodes stored IQ2_XXS rows with VBMI's permutes of bytes, for which the whole codebook fits in registers.
// A lane is a row, and its bytes are a unit's four cells. So a step has one column of each cell,
// and the input must be in that order: see cellsInterleaved.
type permuter struct {
	*Kernel
	codebookFormat
	// digits has two bits for each of an entry's first four columns, and for each of its last four.
	digits [2][]reg.VecPhysical
	// levels gives the first and the second level of a pair: two digits, and above them two signs.
	levels []reg.VecPhysical
	// signPlaces brings each pair's signs there. For the last pair it brings all seven, which lastSigns completes.
	signPlaces, lastSigns []reg.VecPhysical
	lowNibbles            reg.VecPhysical

	words       []reg.VecPhysical
	pair, spare reg.VecPhysical
}

// permutedKernels returns those for the mapped rows of IQ2_XXS. All of their tiles read wide panels.
func permutedKernels(format *quantblock.Format, wide listing.Tile) listing.Kernels {
	layout := panel.Of(format.Grid)
	c := codebookFormat{Format: format, book: stock.CodebookOf(format), layout: layout.Wide()}
	product := func(shape tile) string { return integerProduct(AVX512, c.Type, layout, shape, true) }
	return listing.Kernels{
		Tiles:    append(tiles([]tile{{2, 2}, {2, 4}}, product), wide),
		Quantize: quantizer(c.Type, layout, cellsInterleaved),
		Stored: listing.Stored{
			Expand: c.permutedExpander(),
			Direct: tiles([]tile{{1, 1}, {1, 2}, {1, 4}}, c.permutedDirect),
		},
	}
}

func (c codebookFormat) beginPermuter(kind, suffix, signature string) (*permuter, string) {
	k, name := AVX512.Begin(kind+listing.Title(c.Type)+suffix, "func"+signature)
	p := &permuter{
		Kernel: k, codebookFormat: c, words: k.Vectors(4), pair: k.Vector(), spare: k.Vector(),
	}
	for half := range p.digits {
		p.digits[half] = p.loadTable(len(c.book.Levels)/stock.Cell, func(entry int) (digits int) {
			for i, level := range c.book.Levels[entry*stock.Cell+4*half:][:4] {
				digits |= slices.Index(c.Levels, level) << (2 * i)
			}
			return digits
		})
	}
	p.levels = p.loadTable(2*k.Bytes(), func(i int) int {
		column, pair := i/k.Bytes(), i%k.Bytes()
		level := int(c.Levels[pair>>(2*column)&3])
		return c.layout.Bias + level*(1-2*(pair>>(4+column)&1))
	})
	p.signPlaces = p.loadTable(4*k.Bytes(), func(i int) int {
		first := i/4%2*32 + i%4*signBits // in the 64 bits of two lanes
		if pair := i / k.Bytes(); pair < 3 {
			return (first + 2*pair - 4) & 63
		}
		return first
	})
	p.lastSigns = p.loadTable(1<<signBits, func(signs int) int {
		return (signs>>(signBits-1) | bits.OnesCount(uint(signs))&1<<1) << 4
	})
	p.lowNibbles = p.loadTable(k.Bytes(), func(int) int { return 0x0f })[0]
	return p, name
}

// loadTable fills new registers with some bytes.
func (p *permuter) loadTable(size int, value func(index int) int) []reg.VecPhysical {
	registers := p.Vectors(size / p.Bytes())
	for i, register := range registers {
		table := make([]byte, p.Bytes())
		for at := range table {
			table[at] = byte(value(i*p.Bytes() + at))
		}
		VMOVDQU32(byteWords(table), register)
	}
	return registers
}

// eachBlock writes the loops over a panel's stored blocks, a register's rows at a time, and ends the kernel.
func (p *permuter) eachBlock(begin func(), block func(rows [2]strip, row reg.Register), end func(row reg.Register)) {
	row, storedBytes := Copy(I32(0)), p.Type.BlockBytes()
	rowBytes := rowBytesOf(storedBytes)
	top := p.Label()
	first := newStrip(row, rowBytes)
	second := strip{GP64(), GP64(), first.stride, first.triple}
	LEAQ(Mem{Base: first.upper, Index: first.stride, Scale: panel.Strip}, second.upper)
	LEAQ(Mem{Base: first.lower, Index: first.stride, Scale: panel.Strip}, second.lower)
	next := Integer("ahead") // which is meant for one strip, and becomes a panel
	LEAQ(Mem{Base: first.upper, Index: next, Scale: panel.Rows / panel.Strip}, next)
	begin()
	p.Loop(Integer("blocks"), 1, func() {
		prefetch(At(next, 0), p.Lanes*storedBytes)
		block([2]strip{first, second}, row)
		Advance(p.Lanes*storedBytes, next)
		Advance(storedBytes, first.upper, first.lower, second.upper, second.lower)
	})
	end(row)
	Advance(p.Lanes, row)
	CMPQ(row, I32(panel.Rows))
	JL(top)
	p.End()
}

// copyD puts the rows' D side by side.
func (p *permuter) copyD(rows [2]strip, dst Mem) {
	for row := range p.Lanes {
		d := GP32()
		MOVWLZX(rows[row/panel.Strip].at(row%panel.Strip, 0), d)
		MOVW(d.As16(), dst.Offset(2*row))
	}
}

// loadWords fills words with those of two units.
func (p *permuter) loadWords(rows [2]strip, unit int) {
	at := wordsAt + 8*unit
	for row, v := range p.words {
		VMOVDQU32(rows[0].at(row, at), v.AsX())
		VINSERTI32X4(U8(1), rows[0].at(row+4, at), v, v)
		VINSERTI32X4(U8(2), rows[1].at(row, at), v, v)
		VINSERTI32X4(U8(3), rows[1].at(row+4, at), v, v)
	}
	transposeQuarters(p.words, p.pair, p.spare)
}

// eachUnit calls step with the levels of each step, and then finish with the unit's scales. One or two units go
// together, and take turns at each pair of steps.
func (p *permuter) eachUnit(rows [2]strip, together int, step func(unit, step int, levels reg.VecPhysical),
	finish func(unit int, scales reg.VecPhysical),
) {
	last := p.Vectors(together) // the digits of the last four columns
	entries := func(unit int) reg.VecPhysical { return p.words[unit%2*2] }
	signs := func(unit int) reg.VecPhysical { return p.words[unit%2*2+1] }
	for first := 0; first < p.Size/panel.Unit; first += together {
		if first%2 == 0 {
			p.loadWords(rows, first)
		}
		for i := range together {
			p.lookUp(entries(first+i), last[i])
		}
		for pair := range stock.Cell / 2 {
			for i := range together {
				p.loadPair(pair, [...]reg.VecPhysical{entries(first + i), last[i]}[pair/2], signs(first+i))
				for column, table := range p.levels {
					VPERMB(table, p.pair, p.spare)
					step(first+i, 2*pair+column, p.spare)
				}
			}
		}
		for unit := first; unit < first+together; unit++ {
			VPSRLD(U8(scaleShift-1), signs(unit), signs(unit))
			VPORD(Words(1), signs(unit), signs(unit))
			finish(unit, signs(unit))
		}
	}
}

// lookUp replaces entries' numbers with the digits of their first four columns, and puts the others in last.
func (p *permuter) lookUp(entries, last reg.VecPhysical) {
	VPMOVB2M(entries, reg.K1)
	KNOTQ(reg.K1, reg.K2)
	VMOVDQA32(entries, last)
	for half, cells := range []reg.VecPhysical{entries, last} {
		// Each permute reaches 128 entries, and leaves the numbers of the others.
		VPERMI2B(p.digits[half][1], p.digits[half][0], reg.K2, cells)
		VPERMI2B(p.digits[half][3], p.digits[half][2], reg.K1, cells)
	}
}

// loadPair fills pair with two columns of each cell.
func (p *permuter) loadPair(pair int, cells, signs reg.VecPhysical) {
	if pair%2 == 1 {
		VPSRLW(U8(4), cells, cells)
	}
	VPMULTISHIFTQB(signs, p.signPlaces[pair], p.pair)
	if pair == 3 {
		VPERMI2B(p.lastSigns[1], p.lastSigns[0], p.pair)
	}
	const secondWhereThird = 0xd8
	VPTERNLOGD(U8(secondWhereThird), p.lowNibbles, cells, p.pair)
}

// permutedExpander makes a wide panel of stored rows, with the cells interleaved.
func (c codebookFormat) permutedExpander() string {
	p, name := c.beginPermuter("expand", "", listing.TransposeSignature)
	var dst reg.Register
	p.eachBlock(func() { dst = Integer("dst") }, func(rows [2]strip, row reg.Register) {
		p.copyD(rows, At(dst, 0).Idx(row, 2))
		p.eachUnit(rows, 2, func(unit, step int, levels reg.VecPhysical) {
			VMOVDQU32(levels, At(dst, c.layout.CodesAt+unit*c.layout.UnitBytes+step*panel.VectorBytes).Idx(row, 4))
		}, func(unit int, scales reg.VecPhysical) {
			VPMOVDB(scales, At(dst, c.layout.ScaleAt(unit, 0)).Idx(row, 1))
		})
		Advance(c.layout.Bytes, dst)
	}, func(reg.Register) {})
	return name
}

// permutedDirect multiplies stored rows by a few tokens, with the float steps of direct.
func (c codebookFormat) permutedDirect(shape tile) string {
	p, name := c.beginPermuter("direct", "x"+strconv.Itoa(shape.tokens), listing.DirectSignature)
	// The steps of a sum wait for each other, so few tokens need two units at a time.
	together := min(2, 4/shape.tokens)
	units, sums := p.Vectors(together*shape.tokens), p.Vectors(shape.tokens)
	sumsOf := func(unit int) []reg.VecPhysical { return units[unit%together*shape.tokens:][:shape.tokens] }
	d, outputs := AllocLocal(2*p.Lanes), AllocLocal(shape.tokens*p.Bytes())
	var input reg.Register
	inputAt := func(token, offset int) Mem { return At(input, token*c.layout.InputBytes+offset) }
	p.eachBlock(func() {
		input = Integer("input")
		Zero(p.spare)
		for token := range shape.tokens {
			VMOVUPS(p.spare, outputs.Offset(token*p.Bytes()))
		}
	}, func(rows [2]strip, _ reg.Register) {
		p.copyD(rows, d)
		Zero(sums...)
		p.eachUnit(rows, together, func(unit, step int, levels reg.VecPhysical) {
			for token, sum := range sumsOf(unit) {
				if step == 0 {
					VPBROADCASTD(inputAt(token, c.layout.SumsAt+4*unit), sum)
				}
				VPDPBUSD_BCST(inputAt(token, unit*panel.Unit+4*step), levels, sum)
			}
		}, func(unit int, scales reg.VecPhysical) {
			for token, sum := range sumsOf(unit) {
				VPMULLD(scales, sum, sum)
				VPADDD(sum, sums[token], sums[token])
			}
		})
		VCVTPH2PS(d, p.spare)
		VMULPS(Float(c.Unit()), p.spare, p.spare)
		for token, sum := range sums {
			VCVTDQ2PS(sum, sum)
			VMULPS(p.spare, sum, sum)
			VBROADCASTSS(inputAt(token, c.layout.InputScaleAt), p.pair)
			VFMADD213PS(outputs.Offset(token*p.Bytes()), p.pair, sum)
			VMOVUPS(sum, outputs.Offset(token*p.Bytes()))
		}
		Advance(shape.tokens*c.layout.InputBytes, input)
	}, func(row reg.Register) {
		out, stride := Integer("out"), Integer("stride")
		for token := range shape.tokens {
			VMOVUPS(outputs.Offset(token*p.Bytes()), p.spare)
			VMOVUPS(p.spare, At(out, 0).Idx(row, 4))
			LEAQ(At(out, 0).Idx(stride, 4), out)
		}
	})
	return name
}
