package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// scan has four sums in flight at either level: AVX-512 takes two rows of the strip at a time.
func scan(erases bool) func(*Kernel) {
	return func(f *Kernel) {
		across := listing.ScanStrip / f.Lanes
		sums, changes := f.Vectors(4), f.Vectors(across)
		factor, k, q, v := f.Vector(), f.Vector(), f.Vector(), f.Vector()
		factors, value := Integer("factors"), Integer("value")
		// eachRow gives body each register's worth of the strip, and leaves the total of the sums in the first.
		eachRow := func(state reg.Register, load func(row int), body func(i int), advance func(rows int)) {
			Zero(sums...)
			rows := len(sums) / across
			f.Loop(Integer("rows"), rows, func() {
				for i := range sums {
					if i%across == 0 {
						load(i / across)
					}
					body(i)
				}
				Advance(len(sums)*f.Bytes(), state)
				advance(rows)
			})
			for i := across; i < len(sums); i++ {
				VADDPS(sums[i], sums[i-across], sums[i-across])
			}
		}

		VBROADCASTSS(At(factors, listing.ScanRate), factor)
		for i, change := range changes {
			VMULPS(At(value, i*f.Bytes()), factor, change)
		}
		if erases {
			state, key := Integer("state"), Integer("key")
			eachRow(state,
				func(row int) { VBROADCASTSS(At(key, 4*row), k) },
				func(i int) { VFMADD231PS(At(state, i*f.Bytes()), k, sums[i]) },
				func(rows int) { Advance(4*rows, key) })
			VBROADCASTSS(At(factors, listing.ScanErase), factor)
			for i, change := range changes {
				VFNMADD231PS(sums[i], factor, change)
			}
		}

		state, next, key, query := Integer("state"), Integer("next"), Integer("key"), Integer("query")
		VBROADCASTSS(At(factors, listing.ScanDecay), factor)
		eachRow(state, func(row int) {
			VBROADCASTSS(At(key, 4*row), k)
			VBROADCASTSS(At(query, 4*row), q)
		}, func(i int) {
			VMULPS(At(state, i*f.Bytes()), factor, v)
			VFMADD231PS(changes[i%across], k, v)
			VMOVUPS(v, At(next, i*f.Bytes()))
			VFMADD231PS(v, q, sums[i])
		}, func(rows int) {
			Advance(len(sums)*f.Bytes(), next)
			Advance(4*rows, key, query)
		})

		out := Integer("out")
		VBROADCASTSS(At(factors, listing.ScanGain), factor)
		VBROADCASTSS(At(factors, listing.ScanSkip), k)
		for i := range across {
			VMULPS(sums[i], factor, v)
			VFMADD231PS(At(value, i*f.Bytes()), k, v)
			VMOVUPS(v, At(out, i*f.Bytes()))
		}
	}
}
