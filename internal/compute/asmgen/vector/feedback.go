package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// spreadErrors subtracts errors × factors[i] from each of count > 0 columns of x.
// It uses up its registers.
func spreadErrors(f *Kernel, x, factors, count reg.Register, errors []reg.VecPhysical, factor, v reg.VecPhysical) {
	f.Loop(count, 1, func() {
		VBROADCASTSS(At(factors, 0), factor)
		for i, e := range errors {
			VMOVUPS(At(x, i*f.Bytes()), v)
			VFNMADD231PS(factor, e, v)
			VMOVUPS(v, At(x, i*f.Bytes()))
		}
		Advance(lanesBytes, x)
		Advance(4, factors)
	})
}

func spread(f *Kernel) {
	source, errors := Integer("errors"), f.Vectors(lanesBytes/f.Bytes())
	for i, e := range errors {
		VMOVUPS(At(source, i*f.Bytes()), e)
	}
	spreadErrors(f, Integer("x"), Integer("factors"), Integer("n"), errors, f.Vector(), f.Vector())
}

func feed(newGrid func(*Kernel) grid) func(*Kernel) {
	return func(f *Kernel) { newGrid(f).feed() }
}

func (g grid) feed() {
	f, trial, stride := g.Kernel, Integer("trial"), Integer("stride")
	q, r, loss, spare := f.Vector(), f.Vector(), f.Vector(), f.Vector()
	for offset := 0; offset < lanesBytes; offset += f.Bytes() {
		g.load(At(trial, offset), spare)
		Zero(loss)
		x, weights, factors, left := Integer("x"), Integer("weights"), Integer("spread"), Integer("n")
		Advance(offset, x)
		Advance(4, factors) // each row of the spread is read from just past its diagonal
		round := func() {
			g.round(At(x, 0), q, r, spare)
			VBROADCASTSS(At(weights, 0), spare)
			VMULPS(r, spare, spare)
			VFMADD231PS(r, spare, loss)
		}
		DECQ(left)
		f.Loop(left, 1, func() {
			round()
			Advance(lanesBytes, x)
			spreadErrors(f, Copy(x), Copy(factors), Copy(left), []reg.VecPhysical{r}, q, spare)
			Advance(4, weights)
			LEAQ(Mem{Base: factors, Index: stride, Scale: 4, Disp: 4}, factors)
		})
		round()
		VMOVUPS(loss, At(trial, offset+2*lanesBytes))
	}
}

// settle keeps a cell's errors in registers, so each later column is stored once.
func settle(f *Kernel) {
	errors, v, factor := f.Vectors(cell), f.Vector(), f.Vector()
	x, q, step, loss := Integer("x"), Integer("q"), Integer("step"), Integer("loss")
	f.Repeat(lanesBytes/f.Bytes(), func() {
		stride := Integer("stride")
		// takeOff subtracts the first errors, times one column of the spread, from dst.
		takeOff := func(count int, factors reg.Register, column int, dst reg.VecPhysical) {
			row := Copy(factors)
			for _, e := range errors[:count] {
				VBROADCASTSS(At(row, 4*column), factor)
				VFNMADD231PS(factor, e, dst)
				LEAQ(Mem{Base: row, Index: stride, Scale: 4}, row)
			}
		}
		factors, weights := Integer("spread"), Integer("weights")
		for column, e := range errors {
			VMOVUPS(At(x, column*lanesBytes), e)
			VMOVUPS(At(step, 0), v)
			VFNMADD231PS(At(q, column*lanesBytes), v, e)
			takeOff(column, factors, column, e)
			VMOVUPS(e, At(x, column*lanesBytes))
		}
		VMOVUPS(At(loss, 0), v)
		for column, e := range errors {
			VBROADCASTSS(At(weights, 4*column), factor)
			VMULPS(e, factor, factor)
			VFMADD231PS(e, factor, v)
		}
		VMOVUPS(v, At(loss, 0))

		later, left := Copy(x), Integer("n")
		SUBQ(I32(cell), left)
		JLE(LabelRef("done"))
		f.Loop(left, 1, func() {
			VMOVUPS(At(later, cell*lanesBytes), v)
			takeOff(cell, factors, cell, v)
			VMOVUPS(v, At(later, cell*lanesBytes))
			Advance(lanesBytes, later)
			Advance(4, factors)
		})
		Label("done")
		Advance(f.Bytes(), x, q, step, loss)
	})
}
