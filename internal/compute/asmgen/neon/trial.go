package main

import . "github.com/zenlm/zq/internal/compute/asmgen/arm"

const lanesBytes = 4 * width // simd.Lanes

// The fields of a simd.Trial, in bytes.
const (
	trialStep = lanesBytes * iota
	trialMin
	trialLoss
	trialRQ
	_
	trialQQ
)

// passes runs body for each register's worth of a simd.Lanes. part returns the address of that
// pass's share of an argument.
func passes(k *Kernel, body func(part func(name string) R)) {
	offset := k.Constant(0)
	k.Repeat(lanesBytes/Bytes, func() {
		body(func(name string) R {
			pointer := k.Integer(name)
			k.AddIndex(pointer, offset, 0)
			return pointer
		})
		k.Advance(Bytes, offset)
	})
}

// loadAll returns new registers with some vectors from memory.
func loadAll(k *Kernel, count int, base R, offset, stride int) []V {
	vectors := k.Vectors(count)
	for i, v := range vectors {
		k.Load(v, Bytes, base, offset+i*stride)
	}
	return vectors
}

func storeAll(k *Kernel, vectors []V, base R, offset int) {
	for i, v := range vectors {
		k.Store(v, Bytes, base, offset+i*lanesBytes)
	}
}

// addTerm adds a × b to a sum without fusing.
func addTerm(k *Kernel, sum, a, b, spare V) {
	k.Do(FMUL, spare, a, b)
	k.Do(FADD, sum, sum, spare)
}

// A table lookup takes four byte indices for each float: those of the first, plus so many of floatStep.
const firstFloat, floatStep = 0x03020100, 0x04040404

// grid is a register's worth of a simd.Trial's grids.
type grid struct {
	*Kernel
	step, minimum, inverse V
	nearest                func(q, spare V) // moves q to one of the grid's integers
}

func newRange(k *Kernel) grid {
	low, high := k.Broadcast("low"), k.Broadcast("high")
	return grid{k, k.Vector(), k.Vector(), k.Vector(), func(q, _ V) {
		k.Do(FMAX, q, q, low)
		k.Do(FMIN, q, q, high)
		k.Do(FRINTN, q, q)
	}}
}

// newLadder rounds to a simd.Ladder, by a binary search of its bounds.
func newLadder(k *Kernel) grid {
	ladder := k.Integer("ladder")
	rungs, bounds := loadAll(k, 4, ladder, 0, Bytes), loadAll(k, 4, ladder, 4*Bytes, Bytes)
	first, index, above := k.Words(firstFloat), k.Vector(), k.Vector()
	strides := []V{k.Words(8 * floatStep), k.Words(4 * floatStep), k.Words(2 * floatStep), k.Words(floatStep)}
	return grid{k, k.Vector(), k.Vector(), k.Vector(), func(q, next V) {
		k.Move(index, first)
		for _, stride := range strides {
			k.Do(ADD, next, index, stride)
			k.Do(TBL4, above, bounds[0], next)
			k.Do(FCMGT, above, q, above)
			k.Do(BIT, index, next, above)
		}
		k.Do(TBL4, q, rungs[0], index)
	}}
}

func (g grid) load(trial R) {
	g.Scope(func() {
		tiny, square := g.Float(0x1p-80), g.Vector()
		g.Load(g.step, Bytes, trial, trialStep)
		g.Load(g.minimum, Bytes, trial, trialMin)
		g.Do(FDIV, g.inverse, g.Float(1), g.step)
		g.Do(FMUL, square, g.step, g.step)
		g.Do(FCMGT, tiny, tiny, square)
		g.Do(BIC, g.inverse, g.inverse, tiny)
	})
}

// round leaves the nearest integer in q and the residual in r.
func (g grid) round(x R, q, r, spare V) {
	g.Load(r, Bytes, x, 0)
	g.Do(FADD, r, r, g.minimum)
	g.Do(FMUL, q, r, g.inverse)
	g.nearest(q, spare)
	g.Do(FMUL, spare, q, g.step)
	g.Do(FSUB, r, r, spare)
}

func try(newGrid func(*Kernel) grid) func(*Kernel) {
	return func(k *Kernel) { passes(k, newGrid(k).try) }
}

// try is simd.Trial.Run, operation for operation: nothing here may be fused.
func (g grid) try(part func(string) R) {
	k, trial, x, weights := g.Kernel, part("trial"), part("x"), part("weights")
	g.load(trial)
	r, q, weight, weighted, spare, sums := k.Vector(), k.Vector(), k.Vector(), k.Vector(), k.Vector(), k.Vectors(5)
	loss, sumRQ, sumR, sumQQ, sumQ := sums[0], sums[1], sums[2], sums[3], sums[4]
	k.Zero(sums...)
	k.Loop(k.Integer("n"), 1, func() {
		g.round(x, q, r, spare)
		k.Load(weight, Bytes, weights, 0)
		k.Do(FMUL, weighted, weight, r)
		addTerm(k, loss, weighted, r, spare)
		addTerm(k, sumRQ, weighted, q, spare)
		k.Do(FADD, sumR, sumR, weighted)
		k.Do(FMUL, weighted, weight, q)
		addTerm(k, sumQQ, weighted, q, spare)
		k.Do(FADD, sumQ, sumQ, weighted)
		k.Advance(lanesBytes, x, weights)
	})
	storeAll(k, sums, trial, trialLoss)
}
