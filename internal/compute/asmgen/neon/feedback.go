package main

import . "github.com/zenlm/zq/internal/compute/asmgen/arm"

// spreadErrors subtracts errors × factors[i] from each of count > 0 columns of x.
// It uses up its general registers.
func spreadErrors(k *Kernel, x, factors, count R, errors []V, factor, v V) {
	k.Loop(count, 1, func() {
		k.Load(factor, 4, factors, 0)
		for i, e := range errors {
			k.Load(v, Bytes, x, i*Bytes)
			k.ByLane(FMLSLane, v, e, factor, 0)
			k.Store(v, Bytes, x, i*Bytes)
		}
		k.Advance(lanesBytes, x)
		k.Advance(4, factors)
	})
}

func spread(k *Kernel) {
	errors := loadAll(k, lanesBytes/Bytes, k.Integer("errors"), 0, Bytes)
	spreadErrors(k, k.Integer("x"), k.Integer("factors"), k.Integer("n"), errors, k.Vector(), k.Vector())
}

func feed(newGrid func(*Kernel) grid) func(*Kernel) {
	return func(k *Kernel) { passes(k, newGrid(k).feed) }
}

func (g grid) feed(part func(string) R) {
	k, trial, x := g.Kernel, part("trial"), part("x")
	weights, factors, stride, left := k.Integer("weights"), k.Integer("spread"), k.Integer("stride"), k.Integer("n")
	g.load(trial)
	q, r, loss, spare := k.Vector(), k.Vector(), k.Vector(), k.Vector()
	round := func() {
		g.round(x, q, r, spare)
		k.Load(spare, 4, weights, 0)
		k.ByLane(FMULLane, spare, r, spare, 0)
		k.Do(FMLA, loss, spare, r)
	}
	k.Zero(loss)
	k.Advance(-1, left)
	k.Loop(left, 1, func() {
		round()
		k.Advance(lanesBytes, x)
		k.Advance(4, weights, factors) // each row of the spread is read from just past its diagonal
		spreadErrors(k, k.Copy(x), k.Copy(factors), k.Copy(left), []V{r}, q, spare)
		k.AddIndex(factors, stride, 2)
	})
	round()
	k.Store(loss, Bytes, trial, trialLoss)
}

// settle keeps a cell's errors in registers, so each later column is stored once.
func settle(k *Kernel) {
	v, factor, stride := k.Vector(), k.Vector(), k.Integer("stride")
	passes(k, func(part func(string) R) {
		x, q, factors, weights := part("x"), part("q"), k.Integer("spread"), k.Integer("weights")
		errors, step := loadAll(k, cell, x, 0, lanesBytes), loadAll(k, 1, part("step"), 0, 0)[0]
		row := k.General()
		// takeOff subtracts the first errors, times one column of the spread, from dst.
		takeOff := func(count, column int, dst V) {
			k.Line("MOVD R%d, R%d", factors, row)
			for _, e := range errors[:count] {
				k.Load(factor, 4, row, 4*column)
				k.ByLane(FMLSLane, dst, e, factor, 0)
				k.AddIndex(row, stride, 2)
			}
		}
		loss := part("loss")
		sum := loadAll(k, 1, loss, 0, 0)
		for column, e := range errors {
			k.Load(v, Bytes, q, column*lanesBytes)
			k.Do(FMLS, e, v, step)
			takeOff(column, column, e)
			k.Load(factor, 4, weights, 4*column)
			k.ByLane(FMULLane, v, e, factor, 0)
			k.Do(FMLA, sum[0], v, e)
		}
		storeAll(k, errors, x, 0)
		storeAll(k, sum, loss, 0)

		left := k.Integer("n")
		k.Advance(-cell, left)
		k.Line("CBZ R%d, done", left)
		k.Loop(left, 1, func() {
			k.Load(v, Bytes, x, cell*lanesBytes)
			takeOff(cell, cell, v)
			k.Store(v, Bytes, x, cell*lanesBytes)
			k.Advance(lanesBytes, x)
			k.Advance(4, factors)
		})
		k.Line("done:")
	})
}
