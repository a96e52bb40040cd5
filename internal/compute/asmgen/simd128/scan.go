package main

import (
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/wasm"
)

// scan takes half of the strip at a time, so that its variables fit the registers of x86.
func scan(erases bool) func(kernel) {
	return func(k kernel) {
		for first := 0; first < 4*listing.ScanStrip; first += 4 * Bytes {
			scanColumns(k, first, erases)
		}
	}
}

// scanColumns is for the four vectors that begin some bytes into each row.
func scanColumns(k kernel, first int, erases bool) {
	const rowBytes = 4 * listing.ScanStrip
	factor := func(offset int) Code { return LoadSplat(k.argument["factors"], offset) }
	pointer := func(name string) Local { return k.Let(Integer, k.argument[name]) }
	at := func(row Local, i int) Code { return Load(row, first+i*Bytes) }
	var sums, changes [4]Local
	for i := range sums {
		sums[i] = k.Let(Vector, Words(0))
		changes[i] = k.Let(Vector, FMultiply(at(k.argument["value"], i), factor(listing.ScanRate)))
	}
	if erases {
		state, key := pointer("state"), pointer("key")
		k.Loop(k.argument["rows"], 1, func() {
			left := k.Let(Vector, LoadSplat(key, 0))
			for i, sum := range sums {
				k.Set(sum, FAdd(sum, FMultiply(at(state, i), left)))
			}
			k.Advance(rowBytes, state)
			k.Advance(4, key)
		})
		for i, sum := range sums {
			k.Set(changes[i], FSubtract(changes[i], FMultiply(sum, factor(listing.ScanErase))))
			k.Set(sum, Words(0))
		}
	}
	state, next, key, query := pointer("state"), pointer("next"), pointer("key"), pointer("query")
	decay := k.Let(Vector, factor(listing.ScanDecay))
	k.Loop(k.argument["rows"], 1, func() {
		left, probe := k.Let(Vector, LoadSplat(key, 0)), k.Let(Vector, LoadSplat(query, 0))
		for i, sum := range sums {
			cell := k.Let(Vector, FAdd(FMultiply(at(state, i), decay), FMultiply(changes[i], left)))
			k.Do(Store(next, first+i*Bytes, cell))
			k.Set(sum, FAdd(sum, FMultiply(cell, probe)))
		}
		k.Advance(rowBytes, state, next)
		k.Advance(4, key, query)
	})
	for i, sum := range sums {
		skipped := FMultiply(at(k.argument["value"], i), factor(listing.ScanSkip))
		k.Do(Store(k.argument["out"], first+i*Bytes, FAdd(FMultiply(sum, factor(listing.ScanGain)), skipped)))
	}
}
