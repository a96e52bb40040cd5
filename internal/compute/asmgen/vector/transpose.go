package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

// laneBytes is the part of a register within which the unpacking instructions work.
const laneBytes = 16

// transpose turns runWidth rows of values of some size into columns, laneBytes of each row at a time.
// Each lane holds a square of its own, which perfect shuffles transpose.
func transpose(size int, low, high func(...Op)) func(*Kernel) {
	return func(f *Kernel) {
		side, lanes := laneBytes/size, f.Bytes()/laneBytes
		dst, src, stride := Integer("dst"), Integer("src"), Integer("stride")
		values, spare := f.Vectors(side), f.Vectors(side)
		var flip reg.VecPhysical
		if size == 4 {
			flip = f.Broadcast("flip")
		}
		f.Loop(Integer("n"), side, func() {
			row := Copy(src)
			for first := 0; first < runWidth; first += side * lanes {
				for i := range side * lanes {
					loadLane(f, At(row, 0), values[i%side], i/side)
					ADDQ(stride, row)
				}
				for reach := 1; reach < side; reach *= 2 {
					for i := range side / 2 {
						low(values[i+side/2], values[i], spare[2*i])
						high(values[i+side/2], values[i], spare[2*i+1])
					}
					values, spare = spare, values
				}
				for column, v := range values {
					if flip != nil {
						VXORPS(flip, v, v)
					}
					VMOVUPS(v, At(dst, (column*runWidth+first)*size))
				}
			}
			Advance(laneBytes, src)
			Advance(laneBytes*runWidth, dst)
		})
	}
}

func loadLane(f *Kernel, from Mem, v reg.VecPhysical, lane int) {
	switch {
	case lane == 0:
		VMOVUPS(from, v.AsX())
	case f.Level == AVX512:
		VINSERTF32X4(U8(lane), from, v, v)
	default:
		VINSERTF128(U8(lane), from, v, v)
	}
}
