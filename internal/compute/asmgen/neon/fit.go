package main

import . "github.com/zenlm/zq/internal/compute/asmgen/arm"

// These follow their references in simd/fit.go operation for operation: nothing may be fused.

func refitStep(k *Kernel) {
	zero, change, mask := k.Float(0), k.Vector(), k.Vector()
	passes(k, func(part func(string) R) {
		trial, best := part("trial"), part("best")
		field := func(offset int) V { return loadAll(k, 1, trial, offset, 0)[0] }
		loss, step, sumQQ, sumRQ := field(trialLoss), field(trialStep), field(trialQQ), field(trialRQ)
		k.Do(FDIV, change, sumRQ, sumQQ)
		k.Do(FCMGT, mask, sumQQ, zero)
		k.Do(AND, change, change, mask)
		k.Do(FMUL, sumRQ, change, sumRQ)
		k.Do(FSUB, loss, loss, sumRQ)
		k.Do(FADD, step, step, change)
		kept := loadAll(k, 3, best, 0, lanesBytes)
		k.Do(FCMGT, mask, kept[0], loss)
		for i, value := range []V{loss, step, sumQQ} {
			k.Do(BIT, kept[i], value, mask)
		}
		storeAll(k, kept, best, 0)
	})
}

// summarize compares and selects, since FMIN and FMAX would tell the two zeros apart.
func summarize(k *Kernel) {
	v, mask := k.Vector(), k.Vector()
	passes(k, func(part func(string) R) {
		x, weights := part("x"), part("weights")
		sums := loadAll(k, 3, x, 0, 0)
		smallest, largest, weight := sums[0], sums[1], sums[2]
		k.Zero(weight)
		k.Loop(k.Integer("n"), 1, func() {
			k.Load(v, Bytes, x, 0)
			k.Do(FCMGT, mask, smallest, v)
			k.Do(BIT, smallest, v, mask)
			k.Do(FCMGT, mask, v, largest)
			k.Do(BIT, largest, v, mask)
			k.Load(v, Bytes, weights, 0)
			k.Do(FADD, weight, weight, v)
			k.Advance(lanesBytes, x, weights)
		})
		storeAll(k, sums, part("out"), 0)
	})
}

func weigh(k *Kernel) {
	high, share, least := k.Broadcast("limit"), k.Broadcast("share"), k.Float(0x1p-60)
	low, floor, v, factor := k.Vector(), k.Vector(), k.Vector(), k.Vector()
	k.Do(FNEG, low, high)
	passes(k, func(part func(string) R) {
		x := part("x")
		k.Zero(floor)
		k.Loop(k.Integer("n"), 1, func() {
			k.Load(v, Bytes, x, 0)
			k.Do(FMAX, v, v, low)
			k.Do(FMIN, v, v, high)
			k.Store(v, Bytes, x, 0)
			addTerm(k, floor, v, v, v)
			k.Advance(lanesBytes, x)
		})
		k.Do(FMUL, floor, floor, share)
		k.Do(FADD, floor, floor, least)
		x, weights, importance := part("x"), part("weights"), k.Integer("importance")
		k.Loop(k.Integer("n"), 1, func() {
			k.Load(v, Bytes, x, 0)
			k.Do(FMUL, v, v, v)
			k.Do(FADD, v, floor, v)
			k.Do(FSQRT, v, v)
			k.Load(factor, 4, importance, 0)
			k.ByLane(FMULLane, v, v, factor, 0)
			k.Store(v, Bytes, weights, 0)
			k.Advance(lanesBytes, x, weights)
			k.Advance(4, importance)
		})
	})
}
