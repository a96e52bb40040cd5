package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// floatProduct adds to out the product of a float panel and inputs laid out as
// [block][token][Unit]float32.
func floatProduct(level Level, t gguf.Type, shape tile) string {
	p := beginProduct(level, "product", t, shape)
	return wordProduct(p, t, func(a, b, sum reg.VecPhysical) { VFMADD231PS(a, b, sum) })
}

// pairProduct is the F32 product for words that hold two columns in bfloat16.
func pairProduct(shape tile) string {
	return wordProduct(beginProduct(AVX512, "productPaired", gguf.BF16, shape), gguf.F32, DotPairs)
}

// int16Product is pairProduct for 16-bit integers. Its sums are 32-bit integers.
func int16Product(shape tile) string {
	p := beginProduct(AVX2, "productPaired", gguf.I16, shape)
	p.ahead = nil // it serves long batches, in which the weights come from a cache
	return wordProduct(p, gguf.F32, p.DotInt16())
}

// pairer rounds blocks of 2 × Unit floats to bfloat16, stride bytes apart.
func pairer() string {
	k, name := AVX512.Begin("pair", "func(dst *byte, x *float32, blocks, stride int)")
	dst, x, stride, v := Integer("dst"), Integer("x"), Integer("stride"), k.Vector()
	k.Loop(Integer("blocks"), 1, func() {
		for column := 0; column < 2*panel.Unit; column += k.Lanes {
			VMOVUPS(At(x, 4*column), v)
			VPADDD(Words(0x8000), v, v)
			VPSRLD(U8(16), v, v)
			VPMOVDW(v, At(dst, 2*column))
		}
		Advance(8*panel.Unit, x)
		ADDQ(stride, dst)
	})
	k.End()
	return name
}

func wordProduct(p *product, t gguf.Type, accumulate func(a, b, sum reg.VecPhysical)) string {
	const unrolled = 4
	sums, size := p.cells(), t.BlockBytes()
	columnBytes := panel.Rows * size
	var scale reg.VecPhysical
	if t == gguf.I8 {
		columnBytes, scale = panel.ScaledColumnBytes, p.Vector()
	}
	column := func(index int) {
		p.outer(func(vector int, dst reg.VecPhysical) {
			switch at := p.rows(p.weights, index*columnBytes, size, vector); t {
			case gguf.F16:
				VCVTPH2PS(at, dst)
			case gguf.BF16:
				LoadBF16(at, dst)
			case gguf.I8:
				if vector == 0 {
					VBROADCASTSS(At(p.weights, index*columnBytes+panel.Rows), scale)
				}
				VPMOVSXBD(at, dst)
				VCVTDQ2PS(dst, dst)
				VMULPS(scale, dst, dst)
			default:
				VMOVUPS(at, dst)
			}
		}, func(token int) Mem {
			return At(p.input, 4*(token*panel.Unit+index))
		}, func(token, vector int, weights, input reg.VecPhysical) {
			accumulate(weights, input, sums[token][vector])
		})
	}
	p.passes(func() {
		p.eachOutput(func(token, vector int, at Mem) { VMOVUPS(at, sums[token][vector]) })
		p.Loop(Integer("blocks"), 1, func() {
			p.Repeat(panel.Unit/unrolled, func() {
				if p.ahead != nil {
					p.prefetch(p.weights, 0, unrolled*columnBytes)
				}
				for index := range unrolled {
					column(index)
				}
				Advance(unrolled*columnBytes, p.weights)
				Advance(unrolled*4, p.input)
			})
			Advance((p.tokens-1)*4*panel.Unit, p.input)
		})
		p.store(sums)
	})
	return p.name
}
