package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

const (
	cell    = listing.Cell
	signBit = 1 << 31
)

// search is simd.Search.Nearest for one entry, operation for operation: nothing
// here may be fused.
type search struct {
	*Kernel
	columns, base  int
	offset, tables reg.Register // the pass's first lane, in bytes; the simd.Search
	v              []reg.VecPhysical
}

func nearest(columns, base int) func(*Kernel) {
	return func(f *Kernel) {
		s := &search{
			Kernel: f, columns: columns, base: base,
			offset: Copy(I32(0)), tables: Integer("tables"), v: f.Vectors(14),
		}
		f.Repeat(lanesBytes/f.Bytes(), func() {
			s.quarters()
			s.halves()
			first, second := s.v[0], s.v[1]
			s.scan(first, second, s.v[2:])
			s.expand(first, second, s.v[2:])
			Advance(f.Bytes(), s.offset)
		})
	}
}

// lanes returns the address of this pass's part of each Lanes in an argument.
func (s *search) lanes(name string) func(index int) Mem {
	base := Integer(name)
	ADDQ(s.offset, base)
	return func(index int) Mem { return At(base, index*lanesBytes) }
}

func (s *search) quarters() {
	x, weights, signs, levels := s.lanes("x"), s.lanes("weights"), s.lanes("signs"), Integer("levels")
	step, signed, value, spare := s.v[0], s.v[1], s.v[2], s.v[3]
	VMOVUPS(s.lanes("step")(0), step)
	losses := func(column int, dst []reg.VecPhysical) {
		VMULPS(signs(column), step, signed)
		VMOVUPS(x(column), value)
		for digit, loss := range dst {
			VBROADCASTSS(At(levels, 4*digit), loss)
			VMULPS(signed, loss, loss)
			VSUBPS(loss, value, loss)
			VMULPS(loss, loss, loss)
			VMULPS(weights(column), loss, loss)
		}
		VMINPS(dst[0], dst[1], spare)
		for _, loss := range dst[2:] {
			VMINPS(loss, spare, spare)
		}
		for _, loss := range dst {
			VSUBPS(spare, loss, loss)
		}
	}
	for quarter := range 4 {
		table, low := At(s.tables, quarter*listing.QuarterBytes), s.v[4:][:s.base]
		if s.columns == 4 {
			losses(quarter, low)
			for i, loss := range low {
				VMOVUPS(loss, table.Offset(i*lanesBytes))
			}
			continue
		}
		high := s.v[4+s.base:][:s.base]
		losses(2*quarter, low)
		losses(2*quarter+1, high)
		for i := range s.base * s.base {
			VADDPS(low[i%s.base], high[i/s.base], spare)
			VMOVUPS(spare, table.Offset(i*lanesBytes))
		}
	}
}

func (s *search) halves() {
	size := s.base
	if s.columns == 8 {
		size *= s.base
	}
	high, sum, number, mask, one, low := s.v[0], s.v[1], s.v[2], s.v[3], s.v[4], s.v[5:][:size]
	Zero(number)
	VMOVUPS(Words(^uint32(listing.HalfMask)), mask)
	VMOVUPS(Words(1), one)
	for half := range 2 {
		for i, v := range low {
			VMOVUPS(At(s.tables, 2*half*listing.QuarterBytes+i*lanesBytes), v)
		}
		from, to := Copy(s.tables), Copy(s.tables)
		s.Repeat(size, func() {
			VMOVUPS(At(from, (2*half+1)*listing.QuarterBytes), high)
			for i, v := range low {
				VADDPS(v, high, sum)
				if half == 0 {
					if s.Level == AVX512 {
						VPTERNLOGD(U8(0xea), number, mask, sum) // sum & mask | number
					} else {
						VANDPS(mask, sum, sum)
						VORPS(number, sum, sum)
					}
					VPADDD(one, number, number)
				}
				VMOVUPS(sum, At(to, listing.HalvesAt+half*listing.HalfBytes+i*lanesBytes))
			}
			Advance(lanesBytes, from)
			Advance(size*lanesBytes, to)
		})
	}
}

func (s *search) scan(first, second reg.VecPhysical, v []reg.VecPhysical) {
	best, least, a, b, most, mask := v[0], v[1], v[2], v[3], v[4], v[5]
	Zero(first, second)
	VMOVUPS(Float(math.MaxFloat32), best)
	VMOVUPS(Words(math.MaxInt32), most)
	runs := Integer("runs")
	entry := func(at, half int) Mem {
		offset := GP64()
		MOVWQZX(At(runs, at), offset)
		return At(s.tables, listing.HalvesAt+half*listing.HalfBytes).Idx(offset, 1)
	}
	s.Loop(Integer("count"), 1, func() {
		fours, run := GP64(), Copy(runs)
		MOVWQZX(At(runs, 0), fours)
		secondHalf := entry(2, 1)
		VMOVAPS(most, least)
		s.Loop(fours, 1, func() {
			VPMINSD(entry(4, 0), least, least)
			VMOVUPS(entry(6, 0), a)
			VPMINSD(entry(8, 0), a, a)
			VPMINSD(entry(10, 0), a, a)
			VPMINSD(a, least, least)
			Advance(8, runs)
		})
		Advance(4, runs)
		VADDPS(secondHalf, least, a)
		VPBROADCASTD(At(run, 0), b)
		s.Less(a, best, mask)
		VMINPS(best, a, best)
		s.Choose(mask, least, first)
		s.Choose(mask, b, second)
	})
	VANDPS(Words(listing.HalfMask), first, first)
	VPSRLD(U8(16+6), second, second) // past the count of fours, and from bytes to Lanes
}

func (s *search) expand(first, second reg.VecPhysical, v []reg.VecPhysical) {
	levels, step, rest, level, r, weighted, sums := v[0], v[1], v[2], v[3], v[4], v[5], v[6:9]
	VMOVUPS(At(Integer("levels"), 0), levels.AsY())
	VMOVUPS(s.lanes("step")(0), step)
	x, weights, signs, q, out := s.lanes("x"), s.lanes("weights"), s.lanes("signs"), s.lanes("q"), s.lanes("sums")
	for i, sum := range sums {
		VMOVUPS(out(i), sum)
	}
	addProduct := func(factor, sum reg.VecPhysical) {
		VMULPS(factor, weighted, r)
		VADDPS(r, sum, sum)
	}
	for column := range s.columns {
		number := []reg.VecPhysical{first, second}[2*column/s.columns]
		// Division by the base, exact for numbers as small as these.
		VPMULLW(Words(uint32((511+s.base)/s.base)), number, rest)
		VPSRLD(U8(9), rest, rest)
		VPMULLW(Words(uint32(s.base)), rest, level)
		VPSUBD(level, number, level)
		VMOVAPS(rest, number)
		VPERMPS(levels, level, level)
		VMULPS(signs(column), level, level)
		VMOVUPS(level, q(column))

		VMULPS(step, level, weighted)
		VMOVUPS(x(column), r)
		VSUBPS(weighted, r, r)
		VMULPS(weights(column), r, weighted)
		addProduct(r, sums[0])
		addProduct(level, sums[1])
		VMULPS(weights(column), level, weighted)
		addProduct(level, sums[2])
	}
	for i, sum := range sums {
		VMOVUPS(sum, out(i))
	}
}

func signs(f *Kernel) {
	flip, parity, cheapest, v, costs := f.Broadcast("flip"), f.Vector(), f.Vector(), f.Vector(), f.Vectors(cell)
	out, x, weights := Integer("signs"), Integer("x"), Integer("weights")
	f.Repeat(lanesBytes/f.Bytes(), func() {
		Zero(parity)
		VMOVUPS(Words(math.MaxInt32), cheapest)
		for column, cost := range costs {
			VMOVUPS(At(x, column*lanesBytes), v)
			VXORPS(v, parity, parity)
			VMULPS(At(weights, column*lanesBytes), v, cost)
			VANDPS(Words(signBit-cell), cost, cost)
			VORPS(Words(uint32(column)), cost, cost)
			VPMINSD(cost, cheapest, cheapest)
		}
		VANDPS(flip, parity, parity)
		VPADDD(Words(1), cheapest, cheapest)
		for column, cost := range costs {
			VPSUBD(cheapest, cost, v) // negative for the cheapest alone
			VANDPS(parity, v, v)
			VXORPS(At(x, column*lanesBytes), v, v)
			VANDPS(Words(signBit), v, v)
			VORPS(Float(1), v, v)
			VMOVUPS(v, At(out, column*lanesBytes))
		}
		Advance(f.Bytes(), out, x, weights)
	})
}

func keepBetter(f *Kernel) {
	kept, v, mask := f.Vector(), f.Vector(), f.Vector()
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		best, other := Integer("best"), Integer("other")
		VMOVUPS(At(other, offset), v)
		f.Less(v, At(best, offset), mask)
		f.Loop(Integer("n"), 1, func() {
			VMOVUPS(At(best, offset), kept)
			f.Choose(mask, At(other, offset), kept)
			VMOVUPS(kept, At(best, offset))
			Advance(lanesBytes, best, other)
		})
	}
}
