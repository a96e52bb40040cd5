package main

import (
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
)

func scan(erases bool) func(*Kernel) {
	return func(k *Kernel) {
		const across = listing.ScanStrip / Lanes
		sums, changes, cells := k.Vectors(across), k.Vectors(across), k.Vectors(across)
		factor, left, probe := k.Vector(), k.Vector(), k.Vector()
		factors, value := k.Integer("factors"), k.Integer("value")
		loadRow := func(from R) {
			for i, cell := range cells {
				k.Load(cell, Bytes, from, i*Bytes)
			}
		}
		// byScalar multiplies some registers by the lowest lane of another.
		byScalar := func(op Op, dst, sources []V, scalar V) {
			for i := range dst {
				k.ByLane(op, dst[i], sources[i], scalar, 0)
			}
		}
		byFactor := func(op Op, dst, sources []V, offset int) {
			k.Load(factor, 4, factors, offset)
			byScalar(op, dst, sources, factor)
		}
		storeRow := func(to R) {
			for i, cell := range cells {
				k.Store(cell, Bytes, to, i*Bytes)
			}
		}

		loadRow(value)
		byFactor(FMULLane, changes, cells, listing.ScanRate)
		if erases {
			state, key := k.Integer("state"), k.Integer("key")
			k.Zero(sums...)
			k.Loop(k.Integer("rows"), 1, func() {
				k.Load(left, 4, key, 0)
				loadRow(state)
				byScalar(FMLALane, sums, cells, left)
				k.Advance(across*Bytes, state)
				k.Advance(4, key)
			})
			byFactor(FMLSLane, changes, sums, listing.ScanErase)
		}

		state, next, key, query := k.Integer("state"), k.Integer("next"), k.Integer("key"), k.Integer("query")
		k.Zero(sums...)
		k.Load(factor, 4, factors, listing.ScanDecay)
		k.Loop(k.Integer("rows"), 1, func() {
			k.Load(left, 4, key, 0)
			k.Load(probe, 4, query, 0)
			loadRow(state)
			byScalar(FMULLane, cells, cells, factor)
			byScalar(FMLALane, cells, changes, left)
			storeRow(next)
			byScalar(FMLALane, sums, cells, probe)
			k.Advance(across*Bytes, state, next)
			k.Advance(4, key, query)
		})

		loadRow(value)
		byFactor(FMULLane, cells, cells, listing.ScanSkip)
		byFactor(FMLALane, cells, sums, listing.ScanGain)
		storeRow(k.Integer("out"))
	}
}
