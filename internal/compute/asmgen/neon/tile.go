package main

import (
	"fmt"

	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// tile is the part of the output that a kernel keeps in registers: some vectors of rows
// for each of some tokens. The kernel makes as many passes as cover a panel's rows.
type tile struct {
	vectors, tokens int
}

// cells is a register for each [token][vector] of a tile.
type cells [][]V

// product is what the integer and float kernels have in common.
type product struct {
	*Kernel
	tile
	inputs      []V // for each token, whose lanes the weights are multiplied by in turn
	row         R   // the pass's first
	out, stride R
}

func writeProduct(f *File, kind string, t gguf.Type, shape tile, body func(*product)) string {
	name := fmt.Sprintf("%s%sx%d", kind, listing.Title(t), shape.tokens)
	return f.Function(name, listing.ProductSignature, func(k *Kernel) {
		body(&product{
			Kernel: k, tile: shape, inputs: k.Vectors(shape.tokens),
			row: k.Constant(0), out: k.Integer("out"), stride: k.Integer("stride"),
		})
	})
}

func (p *product) cells() cells {
	c := make(cells, p.tokens)
	for token := range c {
		c[token] = p.Vectors(p.vectors)
	}
	return c
}

func (p *product) zero(c cells) {
	for _, vectors := range c {
		p.Zero(vectors...)
	}
}

// passes runs body for each set of rows.
func (p *product) passes(body func()) {
	rows := p.vectors * Lanes
	p.Repeat(panel.Rows/rows, func() {
		body()
		p.Advance(rows, p.row)
		p.Advance(4*rows, p.out)
	})
}

// loadInputs reads the same bytes of each token's input, which lie stride apart.
func (p *product) loadInputs(bytes int, base R, offset, stride int) {
	for token, v := range p.inputs {
		p.Load(v, bytes, base, token*stride+offset)
	}
}

// eachOutput visits each cell with its place in out.
func (p *product) eachOutput(body func(token, vector int, base R, offset int)) {
	at := p.Copy(p.out)
	for token := range p.tokens {
		if token > 0 {
			p.AddIndex(at, p.stride, 2)
		}
		for vector := range p.vectors {
			body(token, vector, at, vector*Bytes)
		}
	}
}

func (p *product) store(c cells) {
	p.eachOutput(func(token, vector int, base R, offset int) { p.Store(c[token][vector], Bytes, base, offset) })
}

// floatProduct adds to out the product of a float panel and inputs laid out as
// [block][token][Unit]float32.
func floatProduct(f *File, t gguf.Type, shape tile) string {
	return wordProduct(f, "product", t, shape, FMLALane)
}

// pairProduct is the F32 product for words that hold two columns in bfloat16.
func pairProduct(f *File, shape tile) string {
	return wordProduct(f, "productPaired", gguf.F32, shape, BFDOTLane)
}

// pairer rounds blocks of 2 × Unit floats to bfloat16, stride bytes apart.
func pairer(f *File) string {
	return f.Function("pairNEON", quantizeSignature, func(k *Kernel) {
		dst, x, stride, low, high := k.Integer("dst"), k.Integer("x"), k.Integer("stride"), k.Vector(), k.Vector()
		k.Loop(k.Integer("blocks"), 1, func() {
			for at := 0; at < 4*panel.Unit; at += Bytes {
				k.Load(low, Bytes, x, 2*at)
				k.Load(high, Bytes, x, 2*at+Bytes)
				k.Do(BFCVTN, low, low)
				k.Do(BFCVTN.High(), low, high)
				k.Store(low, Bytes, dst, at)
			}
			k.Advance(8*panel.Unit, x)
			k.AddIndex(dst, stride, 0)
		})
	})
}

func wordProduct(f *File, kind string, t gguf.Type, shape tile, multiplyAdd Op) string {
	return writeProduct(f, kind, t, shape, func(p *product) {
		sums, operands, scale, size := p.cells(), p.Vectors(2), p.Vector(), t.BlockBytes()
		columnBytes := panel.Rows * size
		if t == gguf.I8 {
			columnBytes = panel.ScaledColumnBytes
		}
		column := func(weights, scales R, lane int) {
			if t == gguf.I8 {
				p.Load(scale, 4, scales, lane*columnBytes+panel.Rows)
			}
			for first := 0; first < p.vectors; first += 2 {
				if at := lane*columnBytes + first*Lanes*size; t == gguf.I8 {
					loadScaled(p.Kernel, operands, scale, weights, at)
				} else {
					loadFloats(p.Kernel, t, operands, weights, at)
				}
				for token, input := range p.inputs {
					for i, operand := range operands {
						p.ByLane(multiplyAdd, sums[token][first+i], operand, input, lane)
					}
				}
			}
		}
		p.passes(func() {
			scales, input := p.Integer("weights"), p.Integer("input")
			weights := p.Offset(scales, p.row, size/2)
			p.eachOutput(func(token, vector int, base R, offset int) {
				p.Load(sums[token][vector], Bytes, base, offset)
			})
			p.Loop(p.Integer("blocks"), 1, func() {
				p.Repeat(panel.Unit/Lanes, func() {
					p.loadInputs(Bytes, input, 0, 4*panel.Unit)
					for lane := range Lanes {
						column(weights, scales, lane)
					}
					p.Advance(Lanes*columnBytes, weights, scales)
					p.Advance(Bytes, input)
				})
				p.Advance((p.tokens-1)*4*panel.Unit, input)
			})
			p.store(sums)
		})
	})
}

// loadScaled fills two registers from int8s, times the lowest lane of scale.
func loadScaled(k *Kernel, dst []V, scale V, base R, offset int) {
	k.Load(dst[0], 2*Lanes, base, offset)
	k.Do(SXTLBytes, dst[0], dst[0])
	k.Do(SXTLInt16.High(), dst[1], dst[0])
	k.Do(SXTLInt16, dst[0], dst[0])
	for _, v := range dst {
		k.Do(SCVTF, v, v)
		k.ByLane(FMULLane, v, v, scale, 0)
	}
}

// loadFloats fills two registers from values of a float type.
func loadFloats(k *Kernel, t gguf.Type, dst []V, base R, offset int) {
	k.Load(dst[0], Bytes, base, offset)
	if t == gguf.F32 {
		k.Load(dst[1], Bytes, base, offset+Bytes)
		return
	}
	widen := FCVTL
	if t == gguf.BF16 {
		widen = SHLL
	}
	k.Do(widen.High(), dst[1], dst[0])
	k.Do(widen, dst[0], dst[0])
}
