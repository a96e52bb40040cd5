package main

import (
	"encoding/binary"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/asmgen/stock"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

const (
	vectorBytes = 32
	// passCells is how many cells have their fields taken apart together, one in each 16-bit lane.
	passCells = 16
	passUnits = passCells * stock.Cell / panel.Unit
)

// codebookFormat is what the kernels of one IQ1, IQ2 or IQ3 format share.
type codebookFormat struct {
	*quantblock.Format
	book   stock.Codebook
	header stock.Plan
	layout panel.Layout
	table  Mem
}

func newCodebookFormat(f *quantblock.Format) codebookFormat {
	c := codebookFormat{Format: f, book: stock.CodebookOf(f), header: stock.Header(f), layout: panel.Of(f.Grid).Wide()}
	// An entry is loaded as a part of a whole vector, so the table has a margin at each end.
	levels := make([]byte, vectorBytes)
	for _, level := range c.book.Levels {
		levels = append(levels, byte(level))
	}
	c.table = GLOBL("entries"+listing.Title(f.Type), RODATA|NOPTR).Offset(vectorBytes)
	for at, word := range slices.Collect(slices.Chunk(append(levels, levels[:vectorBytes]...), 8)) {
		DATA(8*at, U64(binary.LittleEndian.Uint64(word)))
	}
	return c
}

// decoder looks up the levels of one row's block, a unit at a time, with a column in each byte. Lookups are loads of
// one entry each, which the vector gathers are too slow for.
type decoder struct {
	*Kernel
	codebookFormat
	mover                                 *mover
	levels, signs, flips, scales, a, b, c reg.VecPhysical
	pairOrder, signShifts, sum            reg.VecPhysical
	spreads                               []reg.VecPhysical // for each unit of a pass: from its cells to their columns
	entries                               reg.Register
	indexes, rows                         Mem // on the stack
}

// beginDecoder starts a kernel that has rowBytes on the stack for each row of a strip.
func (c codebookFormat) beginDecoder(kind, signature string, rowBytes int) (*decoder, string) {
	k, name := AVX2.Begin(kind+listing.Title(c.Type), "func"+signature)
	Attributes(0) // the frame is too large for NOSPLIT
	v := k.Vectors(12)
	d := &decoder{
		Kernel: k, codebookFormat: c, mover: newMover(v), spreads: k.Vectors(passUnits), entries: GP64(),
		levels: v[0], signs: v[1], flips: v[2], scales: v[3], a: v[4], b: v[5], c: v[6],
		pairOrder: v[7], signShifts: v[8], sum: v[9],
	}
	indexBytes, frame := 2*len(c.book.Indexes), GP64()
	LEAQ(AllocLocal(vectorBytes+indexBytes+panel.Strip*rowBytes+vectorBytes).Offset(vectorBytes), frame)
	ANDQ(I32(-vectorBytes), frame)
	d.indexes, d.rows = At(frame, 0), At(frame, indexBytes)
	LEAQ(c.table, d.entries)
	for unit, spread := range d.spreads {
		first := uint32(unit)*0x04040404 + 0x01000100
		VMOVDQU(Words(first, first, first+0x02020202, first+0x02020202), spread)
	}
	return d, name
}

// eachRow calls body in a loop, with a row's block and its place on the stack.
func (d *decoder) eachRow(rows strip, rowBytes int, body func(block reg.Register, out Mem)) {
	VMOVDQU(Words(0, 2, 4, 6, 1, 3, 5, 7), d.pairOrder)
	VMOVDQU(Words(0x00100040, 0x00010004), d.signShifts)
	block, out := Copy(rows.upper), Copy(d.rows.Base)
	d.Repeat(panel.Strip, func() {
		body(block, At(out, d.rows.Disp))
		ADDQ(rows.stride, block)
		Advance(rowBytes, out)
	})
}

// topAligned leaves each of 16 fields in the top bits of a 16-bit lane. What lies under them is arbitrary.
func (d *decoder) topAligned(fields []stock.Field, block reg.Register, dst reg.VecPhysical) {
	var (
		windows          [2]int
		bytes, factors   [8]uint32
		anyNeedsShifting bool
	)
	last := d.Type.BlockBytes() - stock.WindowBytes
	windows[0] = min(fields[0].At/8, last)
	windows[1] = windows[0]
	if end := fields[15].At + fields[15].Bits; end > 8*(windows[0]+stock.WindowBytes) {
		windows[1] = min(fields[8].At/8, last)
	}
	for lane, field := range fields {
		end := field.At + field.Bits - 8*windows[lane/8]
		high := (end - 1) / 8
		if high >= stock.WindowBytes {
			panic("a field lies outside its window")
		}
		bytes[lane/2] |= uint32(high<<8|max(high-1, 0)) << (lane % 2 * 16)
		factors[lane/2] |= 1 << (8*high + 8 - end) << (lane % 2 * 16)
		anyNeedsShifting = anyNeedsShifting || end%8 != 0
	}
	switch windows[1] - windows[0] {
	case 0:
		VBROADCASTI128(At(block, windows[0]), dst)
	case stock.WindowBytes:
		VMOVDQU(At(block, windows[0]), dst)
	default:
		VMOVDQU(At(block, windows[0]), dst.AsX())
		VINSERTI128(U8(1), At(block, windows[1]), dst, dst)
	}
	VPSHUFB(Words(bytes[:]...), dst, dst)
	if anyNeedsShifting {
		VPMULLW(Words(factors[:]...), dst, dst)
	}
}

// byCell is topAligned for a pass's cells, each in the half of the register where its columns will be.
func (d *decoder) byCell(fields []stock.Field, block reg.Register, dst reg.VecPhysical) {
	if last := fields[passCells-1]; (last.At+last.Bits-1)/8-fields[0].At/8 >= stock.WindowBytes {
		d.topAligned(fields, block, dst)
		VPERMD(dst, d.pairOrder, dst)
		return
	}
	var ordered []stock.Field
	for _, cell := range []int{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15} {
		ordered = append(ordered, fields[cell])
	}
	d.topAligned(ordered, block, dst)
}

func (d *decoder) indexesAreBytes() bool {
	first := d.book.Indexes[0]
	return len(first) == 1 && first[0].Bits == 8
}

// stageIndexes puts the entries' numbers on the stack, in 16 bits each.
func (d *decoder) stageIndexes(block reg.Register) {
	for first := 0; first < len(d.book.Indexes) && !d.indexesAreBytes(); first += passCells {
		place := 0
		for part, shape := range d.book.Indexes[0] {
			var fields []stock.Field
			for _, index := range d.book.Indexes[first:][:passCells] {
				fields = append(fields, index[part])
			}
			v := [...]reg.VecPhysical{d.a, d.b}[part]
			if shape.Bits == 8 {
				VPMOVZXBW(At(block, fields[0].At/8), v)
			} else {
				d.topAligned(fields, block, v)
				VPSRLW(U8(16-shape.Bits), v, v)
			}
			if part > 0 {
				VPOR(shifted(v, v, place), d.a, d.a)
			}
			place += shape.Bits
		}
		VMOVDQU(d.a, d.indexes.Offset(2*first))
	}
}

func (d *decoder) negates() bool { return d.book.Flips[0].Bits > 1 }

// loadFlips fills flips for a pass. Where flips negate, a cell's eight bits lie in both of its bytes, one place apart.
// So one shift brings those of two columns to the bytes' signs. The lowest bits keep the bytes from being 0.
func (d *decoder) loadFlips(block reg.Register, first int) {
	flips := d.flips
	d.byCell(d.book.Flips[first:][:passCells], block, flips)
	if !d.negates() {
		VPSRAW(U8(15), flips, flips)
		VPAND(Words(uint32(d.book.FlipStep)*0x01010101), flips, flips)
		return
	}
	VPSRLW(U8(16-d.book.Flips[0].Bits), flips, flips)
	if d.book.Flips[0].Bits < 8 {
		VPSRLW(U8(4), flips, d.a)
		VPXOR(flips, d.a, d.a)
		VMOVDQU(Words(0x00808000, 0x80000080, 0x80000080, 0x00808000), d.b)
		VPSHUFB(d.a, d.b, d.a)
		VPOR(d.a, flips, flips)
	}
	VPSLLW(U8(8), flips, d.a)
	VPADDB(flips, flips, flips)
	VPOR(d.a, flips, flips)
	VPOR(Words(0x01010101), flips, flips)
}

func (d *decoder) loadScales(block reg.Register, first int) {
	d.byCell(d.book.Scales[first:][:passCells], block, d.scales)
	VPSRLW(U8(15-d.book.Scales[0].Bits), d.scales, d.scales)
	VPOR(Words(0x00010001), d.scales, d.scales)
}

// lookUp fills levels for a unit. If flips negate, those are still to be given the signs of signs.
func (d *decoder) lookUp(block reg.Register, unit int) {
	columns := d.book.Columns
	for column := 0; column < panel.Unit; column += columns {
		entry, index := (unit*panel.Unit+column)/columns, GP64()
		if d.indexesAreBytes() {
			MOVBQZX(At(block, d.book.Indexes[entry][0].At/8), index)
		} else {
			MOVWQZX(d.indexes.Offset(2*entry), index)
		}
		at := At(d.entries, -column).Idx(index, uint8(columns))
		if column == 0 {
			VMOVQ(at, d.levels.AsX())
		} else {
			VPBLENDD(U8((1<<(columns/4)-1)<<(column/4)), at, d.levels, d.levels)
		}
	}
	VPSHUFB(d.spreads[unit%passUnits], d.flips, d.signs)
	if d.negates() {
		VPMULLW(d.signShifts, d.signs, d.signs)
	} else {
		VPSUBB(d.signs, d.levels, d.levels)
	}
}

// eachUnit calls body after each lookUp of a block.
func (d *decoder) eachUnit(block reg.Register, withScales bool, body func(unit int)) {
	d.stageIndexes(block)
	for unit := range d.Size / panel.Unit {
		if unit%passUnits == 0 {
			d.loadFlips(block, unit/passUnits*passCells)
			if withScales {
				d.loadScales(block, unit/passUnits*passCells)
			}
		}
		d.lookUp(block, unit)
		body(unit)
	}
}

// expander makes a wide panel of stored rows.
func (c codebookFormat) expander() string {
	d, name := c.beginDecoder("expand", listing.TransposeSignature, c.Size)
	eachPanelBlock(d.Kernel, c.Type.BlockBytes(), c.layout.Bytes, func(rows strip, dst, row reg.Register) {
		d.eachRow(rows, c.Size, func(block reg.Register, out Mem) {
			d.eachUnit(block, false, func(unit int) {
				if d.negates() {
					VPSIGNB(d.signs, d.levels, d.levels)
				}
				VPADDB(Words(uint32(c.layout.Bias)*0x01010101), d.levels, d.levels)
				VMOVDQU(d.levels, out.Offset(unit*panel.Unit))
			})
		})
		d.mover.run(c.header.Words, rows, dst, row)
		steps := d.mover.slots[0]
		for column := 0; column < c.Size; column += stock.WindowBytes {
			d.mover.transpose(steps, func(row int) Mem { return d.rows.Offset(row*c.Size + column) })
			for i, step := range steps {
				VMOVDQU(step, At(dst, c.layout.CodesAt+(column/4+i)*panel.VectorBytes).Idx(row, 4))
			}
		}
	})
	return name
}

// direct multiplies stored rows by one token. A block's integer sum is exact, and the float steps after it are
// those of integerKernel, so the bits are a panel's.
func (c codebookFormat) direct() string {
	d, name := c.beginDecoder("direct", listing.DirectSignature, vectorBytes)
	outputs := d.rows.Offset(panel.Strip * vectorBytes)
	var input reg.Register
	eachStoredBlock(d.Kernel, c.Type.BlockBytes(), rowBytesOf(c.Type.BlockBytes()), func() {
		input = Integer("input")
		Zero(d.a)
		VMOVUPS(d.a, outputs)
	}, func(rows strip, _ reg.Register) {
		d.eachRow(rows, vectorBytes, func(block reg.Register, out Mem) {
			d.eachUnit(block, true, func(unit int) { d.addUnit(At(input, unit*panel.Unit), unit) })
			VMOVDQU(d.sum, out)
		})
		d.addBlock(rows, At(input, c.layout.InputScaleAt), outputs)
		Advance(c.layout.InputBytes, input)
	}, func(row reg.Register) {
		VMOVUPS(outputs, d.a)
		VMOVUPS(d.a, At(Integer("out"), 0).Idx(row, 4))
	})
	return name
}

// addUnit adds the products of a unit to sum. The byte product takes unsigned levels, so their signs go to the input.
func (d *decoder) addUnit(input Mem, unit int) {
	VMOVDQU(input, d.a)
	if d.negates() {
		VPSIGNB(d.signs, d.a, d.a)
	} else {
		VPSIGNB(d.levels, d.a, d.a)
		VPABSB(d.levels, d.levels)
	}
	VPMADDUBSW(d.a, d.levels, d.a)
	VPSHUFB(d.spreads[unit%passUnits], d.scales, d.b)
	if unit == 0 {
		VPMADDWD(d.b, d.a, d.sum)
		return
	}
	VPMADDWD(d.b, d.a, d.a)
	VPADDD(d.a, d.sum, d.sum)
}

// addBlock adds up each row's lanes, and takes the sums through D and the input's scale into outputs.
func (d *decoder) addBlock(rows strip, inputScale, outputs Mem) {
	m := d.mover
	m.windows = stock.Windows{}
	hasD := func(w stock.Word) bool { return w.Places[0] == 0 }
	m.assemble(d.header.Words[slices.IndexFunc(d.header.Words, hasD)], rows)
	m.gatherHalves()
	VCVTPH2PS(m.word.AsX(), m.word)
	if d.Shift > 0 {
		VMULPS(Float(d.Unit()), m.word, m.word)
	}
	sums := m.slots[0]
	for i, v := range sums { // rows i and i+4, each with its halves added
		VMOVDQU(d.rows.Offset(i*vectorBytes), m.a)
		VPERM2I128(U8(0x21), d.rows.Offset((i+4)*vectorBytes), m.a, v)
		VPBLENDD(U8(0xf0), d.rows.Offset((i+4)*vectorBytes), m.a, m.a)
		VPADDD(m.a, v, v)
	}
	VPHADDD(sums[1], sums[0], sums[0])
	VPHADDD(sums[3], sums[2], sums[2])
	VPHADDD(sums[2], sums[0], sums[0])
	VCVTDQ2PS(sums[0], sums[0])
	VMULPS(m.word, sums[0], sums[0])
	VBROADCASTSS(inputScale, m.a)
	VFMADD213PS(outputs, m.a, sums[0])
	VMOVUPS(sums[0], outputs)
}

// narrower is the inverse of widener. One shuffle makes a level's code, from four bits that tell all levels apart.
func (c codebookFormat) narrower() string {
	k, name := AVX2.Begin("narrow"+listing.Title(c.Type), "func(dst, src *byte, blocks int)")
	layout := panel.Of(c.Grid)
	shift, table := inverse(layout.Table)
	dst, src, codes, v, part := Integer("dst"), Integer("src"), k.Vector(), k.Vector(), k.Vector()
	VMOVDQU(byteWords(table), codes)
	planes := k.Vectors(layout.Bits)
	k.Loop(Integer("blocks"), 1, func() {
		copyHeader(k, layout, dst, src, v)
		k.Repeat(layout.Size/panel.Unit, func() {
			k.Repeat(panel.VectorBytes/vectorBytes, func() {
				Zero(planes...)
				for step, fields := range layout.Fields() {
					VMOVDQU(At(src, step*panel.VectorBytes), v)
					VPAND(Words(0x0f0f0f0f), shifted(v, v, -shift), v)
					VPSHUFB(v, codes, v)
					for _, field := range fields {
						plane := planes[field.Offset/panel.VectorBytes]
						VPAND(Words(field.Mask), v, part)
						VPOR(shifted(part, part, field.Shift-field.Place), plane, plane)
					}
				}
				for i, plane := range planes {
					VMOVDQU(plane, At(dst, i*panel.VectorBytes))
				}
				Advance(vectorBytes, src, dst)
			})
			Advance(c.layout.UnitBytes-panel.VectorBytes, src)
			Advance(layout.UnitBytes-panel.VectorBytes, dst)
		})
	})
	k.End()
	return name
}

// inverse returns a table that gives the code of each value, from four of its bits.
func inverse(values []byte) (shift int, table []byte) {
	for shift := range 5 {
		table = make([]byte, 16)
		for code, value := range values {
			table[value>>shift&15] = byte(code)
		}
		if !slices.ContainsFunc(values, func(value byte) bool { return values[table[value>>shift&15]] != value }) {
			return shift, table
		}
	}
	panic("no four bits tell the levels apart")
}
