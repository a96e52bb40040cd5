package main

import (
	"math"

	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
)

const (
	cell    = listing.Cell
	signBit = 1 << 31
)

// search is one pass of simd.Search.Nearest for one entry, operation for operation: nothing here may be fused.
type search struct {
	*Kernel
	columns, base             int
	tables, x, weights, signs R
	levels                    []V
	step, first, second       V
}

func nearest(columns, base int) func(*Kernel) {
	return func(k *Kernel) {
		levels := loadAll(k, 2, k.Integer("levels"), 0, Bytes)
		passes(k, func(part func(string) R) {
			s := search{
				Kernel: k, columns: columns, base: base, levels: levels,
				tables: k.Integer("tables"), x: part("x"), weights: part("weights"), signs: part("signs"),
				step: loadAll(k, 1, part("step"), 0, 0)[0], first: k.Vector(), second: k.Vector(),
			}
			k.Scope(func() { s.tabulate(0) })
			k.Scope(func() { s.tabulate(1) })
			k.Scope(s.scan)
			s.expand(part("q"), part("sums"))
		})
	}
}

// losses returns one column's at each level, less the least of them.
func (s search) losses(column int) []V {
	losses := s.Vectors(s.base)
	s.Scope(func() {
		signed, value, weight := s.Vector(), s.Vector(), s.Vector()
		s.Load(signed, Bytes, s.signs, column*lanesBytes)
		s.Load(value, Bytes, s.x, column*lanesBytes)
		s.Load(weight, Bytes, s.weights, column*lanesBytes)
		s.Do(FMUL, signed, signed, s.step)
		for digit, loss := range losses {
			s.ByLane(FMULLane, loss, signed, s.levels[digit/Lanes], digit%Lanes)
			s.Do(FSUB, loss, value, loss)
			s.Do(FMUL, loss, loss, loss)
			s.Do(FMUL, loss, loss, weight)
		}
		least := signed
		s.Move(least, losses[0])
		for _, loss := range losses[1:] {
			s.Do(FMIN, least, least, loss)
		}
		for _, loss := range losses {
			s.Do(FSUB, loss, loss, least)
		}
	})
	return losses
}

// quarter returns the losses of all digits of a quarter of the columns.
func (s search) quarter(index int) []V {
	if s.columns == 4 {
		return s.losses(index)
	}
	sums := s.Vectors(s.base * s.base)
	s.Scope(func() {
		low, high := s.losses(2*index), s.losses(2*index+1)
		for i, sum := range sums {
			s.Do(FADD, sum, low[i%s.base], high[i/s.base])
		}
	})
	return sums
}

// tabulate writes the losses of all first halves, each with its number, or of all second halves.
func (s search) tabulate(half int) {
	s.Scope(func() { storeAll(s.Kernel, s.quarter(2*half+1), s.tables, 0) })
	low, high, sum := s.quarter(2*half), s.Vector(), s.Vector()
	number, one, mask := s.Words(0), s.Words(1), s.Words(listing.HalfMask)
	from, to := s.Copy(s.tables), s.Copy(s.tables)
	s.Repeat(len(low), func() {
		s.Load(high, Bytes, from, 0)
		for i, v := range low {
			s.Do(FADD, sum, v, high)
			if half == 0 {
				s.Do(BIT, sum, number, mask)
				s.Do(ADD, number, number, one)
			}
			s.Store(sum, Bytes, to, listing.HalvesAt+half*listing.HalfBytes+i*lanesBytes)
		}
		s.Advance(lanesBytes, from)
		s.Advance(len(low)*lanesBytes, to)
	})
}

func (s search) scan() {
	best, most, least, v := s.Float(math.MaxFloat32), s.Words(math.MaxInt32), s.Vector(), s.Vectors(4)
	runs, fours, second, entry := s.Integer("runs"), s.General(), s.General(), s.General()
	next := func(dst R) { s.Line("MOVHU.P 2(R%d), R%d", runs, dst) }
	s.Zero(s.first, s.second)
	s.Loop(s.Integer("count"), 1, func() {
		next(fours)
		next(second)
		s.Move(least, most)
		s.Loop(fours, 1, func() {
			for _, loss := range v {
				next(entry)
				s.AddIndex(entry, s.tables, 0)
				s.Load(loss, Bytes, entry, listing.HalvesAt)
			}
			s.Do(SMIN, v[0], v[0], v[1])
			s.Do(SMIN, v[2], v[2], v[3])
			s.Do(SMIN, v[0], v[0], v[2])
			s.Do(SMIN, least, least, v[0])
		})
		loss, offset, better := v[0], v[1], v[2]
		s.Line("VDUP R%d, V%d.S4", second, offset)
		s.AddIndex(second, s.tables, 0)
		s.Load(loss, Bytes, second, listing.HalvesAt+listing.HalfBytes)
		s.Do(FADD, loss, loss, least)
		s.Do(FCMGT, better, best, loss)
		s.Do(BIT, best, loss, better)
		s.Do(BIT, s.first, least, better)
		s.Do(BIT, s.second, offset, better)
	})
	s.Do(AND, s.first, s.first, s.Words(listing.HalfMask))
	s.Shift(s.second, s.second, 32, -6) // from bytes to Lanes
}

func (s search) expand(q, out R) {
	k, sums := s.Kernel, loadAll(s.Kernel, 3, out, 0, lanesBytes)
	base, reciprocal := k.Words(uint32(s.base)), k.Words(uint32((511+s.base)/s.base))
	first, stride := k.Words(firstFloat), k.Words(floatStep)
	rest, level, r, weight, weighted, spare := k.Vector(), k.Vector(), k.Vector(), k.Vector(), k.Vector(), k.Vector()
	for column := range s.columns {
		number := []V{s.first, s.second}[2*column/s.columns]
		// Division by the base, exact for numbers as small as these.
		k.Do(MUL, rest, number, reciprocal)
		k.Shift(rest, rest, 32, -9)
		k.Do(MLS, number, rest, base)
		k.Move(level, first)
		k.Do(MLA, level, number, stride)
		k.Move(number, rest)
		k.Do(TBL2, level, s.levels[0], level)
		k.Load(spare, Bytes, s.signs, column*lanesBytes)
		k.Do(FMUL, level, level, spare)
		k.Store(level, Bytes, q, column*lanesBytes)

		k.Load(r, Bytes, s.x, column*lanesBytes)
		k.Load(weight, Bytes, s.weights, column*lanesBytes)
		k.Do(FMUL, spare, s.step, level)
		k.Do(FSUB, r, r, spare)
		k.Do(FMUL, weighted, weight, r)
		addTerm(k, sums[0], weighted, r, spare)
		addTerm(k, sums[1], weighted, level, spare)
		k.Do(FMUL, weighted, weight, level)
		addTerm(k, sums[2], weighted, level, spare)
	}
	storeAll(k, sums, out, 0)
}

func signs(k *Kernel) {
	flip, one, sign, kept := k.Broadcast("flip"), k.Float(1), k.Words(signBit), k.Words(signBit-cell)
	parity, v := k.Vector(), k.Vector()
	passes(k, func(part func(string) R) {
		x, costs := loadAll(k, cell, part("x"), 0, lanesBytes), loadAll(k, cell, part("weights"), 0, lanesBytes)
		cheapest := k.Words(math.MaxInt32)
		k.Zero(parity)
		for column, cost := range costs {
			k.Do(EOR, parity, parity, x[column])
			k.Do(FMUL, cost, cost, x[column])
			k.Do(AND, cost, cost, kept)
			k.Scope(func() { k.Do(ORR, cost, cost, k.Words(uint32(column))) })
			k.Do(SMIN, cheapest, cheapest, cost)
		}
		k.Do(AND, parity, parity, flip)
		for column, cost := range costs {
			k.Do(CMEQ, v, cost, cheapest)
			k.Do(AND, v, v, parity)
			k.Do(EOR, v, v, x[column])
			k.Do(AND, v, v, sign)
			k.Do(ORR, cost, v, one)
		}
		storeAll(k, costs, part("signs"), 0)
	})
}

func keepBetter(k *Kernel) {
	kept, v, better := k.Vector(), k.Vector(), k.Vector()
	passes(k, func(part func(string) R) {
		best, other := part("best"), part("other")
		load := func() {
			k.Load(kept, Bytes, best, 0)
			k.Load(v, Bytes, other, 0)
		}
		load()
		k.Do(FCMGT, better, kept, v)
		k.Loop(k.Integer("n"), 1, func() {
			load()
			k.Do(BIT, kept, v, better)
			k.Store(kept, Bytes, best, 0)
			k.Advance(lanesBytes, best, other)
		})
	})
}
