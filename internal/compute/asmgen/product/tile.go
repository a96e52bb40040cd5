package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// tile is the part of the output that a kernel keeps in registers: some vectors
// of rows for each of some tokens. Where that is less than a panel's rows, the
// kernel makes several passes.
type tile struct {
	vectors, tokens int
}

// cells is a register for each [token][vector] of a tile.
type cells [][]reg.VecPhysical

// product is what the integer and float kernels have in common.
type product struct {
	*Kernel
	tile
	name           string
	weights, input reg.Register // at the current block
	row            reg.Register // the pass's first row; nil if there is one pass
	ahead          reg.Register // how far past the weights to prefetch
	operands       []reg.VecPhysical
	broadcast      reg.VecPhysical
}

func beginProduct(level Level, kind string, t gguf.Type, shape tile) *product {
	base := fmt.Sprintf("%s%sx%d", kind, listing.Title(t), shape.tokens)
	k, name := level.Begin(base, "func"+listing.ProductSignature)
	p := &product{Kernel: k, tile: shape, name: name, ahead: Integer("ahead"), broadcast: k.Vector()}
	if shape.tokens == 1 { // each vector of weights is used once
		p.operands = k.Vectors(1)
	} else {
		p.operands = k.Vectors(shape.vectors)
	}
	return p
}

func (p *product) cells() cells {
	c := make(cells, p.tokens)
	for token := range c {
		c[token] = p.Vectors(p.vectors)
	}
	return c
}

func (c cells) zero() {
	for _, vectors := range c {
		Zero(vectors...)
	}
}

func (p *product) eachCell(body func(token, vector int)) {
	for token := range p.tokens {
		for vector := range p.vectors {
			body(token, vector)
		}
	}
}

// passes runs body for each set of rows, and ends the kernel.
func (p *product) passes(body func()) {
	pass := func() {
		p.weights, p.input = Integer("weights"), Integer("input")
		body()
	}
	if rows := p.vectors * p.Lanes; rows == panel.Rows {
		pass()
	} else {
		p.row = Copy(I32(0))
		p.Repeat(panel.Rows/rows, func() {
			pass()
			Advance(rows, p.row)
		})
	}
	p.End()
}

// rows addresses one vector's rows in an array of [row] items of the given size.
func (p *product) rows(base reg.Register, offset, itemBytes, vector int) Mem {
	at := At(base, offset+vector*p.Lanes*itemBytes)
	if p.row != nil {
		at = at.Idx(p.row, uint8(itemBytes))
	}
	return at
}

// outer visits each cell with its rows' operand and its token's, the second
// being 32 bits at inputAt, broadcast. Each operand is fetched once.
func (p *product) outer(load func(vector int, dst reg.VecPhysical), inputAt func(token int) Mem,
	body func(token, vector int, operand, input reg.VecPhysical),
) {
	if p.tokens > 1 {
		for vector, operand := range p.operands {
			load(vector, operand)
		}
	}
	for token := range p.tokens {
		VPBROADCASTD(inputAt(token), p.broadcast)
		for vector := range p.vectors {
			operand := p.operands[vector%len(p.operands)]
			if p.tokens == 1 {
				load(vector, operand)
			}
			body(token, vector, operand, p.broadcast)
		}
	}
}

// eachOutput visits each cell with its place in out.
func (p *product) eachOutput(body func(token, vector int, at Mem)) {
	out, stride := Integer("out"), Integer("stride")
	p.eachCell(func(token, vector int) {
		if token > 0 && vector == 0 {
			LEAQ(Mem{Base: out, Index: stride, Scale: 4}, out)
		}
		body(token, vector, p.rows(out, 0, 4, vector))
	})
}

func (p *product) store(c cells) {
	p.eachOutput(func(token, vector int, at Mem) { VMOVUPS(c[token][vector], at) })
}

func (p *product) prefetch(base reg.Register, offset, bytes int) {
	prefetch(At(base, offset).Idx(p.ahead, 1), bytes)
}

func prefetch(at Mem, bytes int) {
	for line := 0; line < bytes; line += 64 {
		PREFETCHT0(at.Offset(line))
	}
}
