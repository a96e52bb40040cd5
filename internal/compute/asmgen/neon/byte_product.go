package main

import (
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
)

const (
	runBytes        = 4 * runWidth
	byteHeaderBytes = listing.ByteHeader * runBytes
)

// toBytes puts four rows of a column into a word. For SMMLA, the words of eight rows lie side by side.
func toBytes(forMatrices bool) func(*Kernel) {
	return func(k *Kernel) {
		scales, words, v := k.Vectors(runWidth/Lanes), k.Vectors(2), k.Vector()
		magnitude, perStep, least, one := k.Words(0x7fffffff), k.Float(1.0/127), k.Float(0x1p-100), k.Float(1)
		x, dst, stride := k.Integer("x"), k.Integer("dst"), k.Integer("stride")
		k.Zero(scales...)
		k.Loop(k.Integer("rows"), 1, func() {
			for i, largest := range scales {
				k.Load(v, Bytes, x, i*Bytes)
				k.Do(AND, v, v, magnitude)
				k.Do(SMAX, largest, largest, v) // as integers, so that a NaN wins
			}
			k.AddIndex(x, stride, 2)
		})
		for i, scale := range scales {
			k.Do(FMUL, scale, scale, perStep)
			k.Store(scale, Bytes, dst, i*Bytes)
			k.Do(FMAX, scale, scale, least)
			k.Do(FDIV, scale, one, scale)
		}

		x, row := k.Integer("x"), k.General()
		k.Advance(byteHeaderBytes, dst)
		k.Loop(k.Integer("rows"), 8, func() {
			for i, scale := range scales {
				k.Line("MOVD R%d, R%d", x, row)
				for place := range 8 {
					k.Load(v, Bytes, row, i*Bytes)
					k.Do(FMUL, v, v, scale)
					k.Do(FCVTNS, v, v)
					k.Insert(words[place/4], v, place%4*8)
					k.AddIndex(row, stride, 2)
				}
				if !forMatrices {
					k.Store(words[0], Bytes, dst, i*Bytes)
					k.Store(words[1], Bytes, dst, runBytes+i*Bytes)
					continue
				}
				for half, zip := range []Op{ZIP1, ZIP2} {
					k.Do(zip, v, words[0], words[1])
					k.Store(v, Bytes, dst, (2*i+half)*Bytes)
				}
			}
			k.AddIndex(x, stride, 5)
			k.Advance(2*runBytes, dst)
		})
	}
}

// byteSquare adds aᵀb to a square, in passes of some rows and columns.
type byteSquare struct {
	*Kernel
	rows, columns int
	// runs is how many runs one call of sum reads. Each column has a word in each.
	runs int
	// sum adds to the sums from the pass's first row in a and its first column in b.
	sum func(sums []V, a, b R)
	// take returns a register, perhaps dst, with the sums of one row for the columns of one vector.
	take func(dst V, sums []V, row, vector int) V
}

func (p byteSquare) write() {
	vectors := p.columns / Lanes
	sums, value, step, aStep := p.Vectors(p.rows*vectors), p.Vector(), p.Vector(), p.Vector()
	for column := 0; column < runWidth; column += p.columns {
		p.Scope(func() {
			out, aSteps, bSteps, firstA := p.Integer("out"), p.Integer("a"), p.Integer("b"), p.Integer("a")
			p.Repeat(runWidth/p.rows, func() {
				a, b := p.Copy(firstA), p.Integer("b")
				p.Advance(byteHeaderBytes, a)
				p.Advance(byteHeaderBytes+4*p.runs*column, b)
				p.Zero(sums...)
				p.Loop(p.Integer("n"), p.runs, func() {
					p.sum(sums, a, b)
					p.Advance(p.runs*runBytes, a, b)
				})
				for i := range sums {
					row, offset := i/vectors, 4*column+i%vectors*Bytes
					p.Do(SCVTF, value, p.take(value, sums, row, i%vectors))
					p.Load(aStep, 4, aSteps, 4*row)
					p.Load(step, Bytes, bSteps, offset)
					p.ByLane(FMULLane, step, step, aStep, 0)
					p.Load(aStep, Bytes, out, row*runBytes+offset)
					p.Do(FMLA, aStep, value, step)
					p.Store(aStep, Bytes, out, row*runBytes+offset)
				}
				p.Advance(p.rows*runBytes, out)
				p.Advance(4*p.rows, aSteps)
				p.Advance(4*p.runs*p.rows, firstA)
			})
		})
	}
}

func addByteProduct(k *Kernel) {
	values, columns := k.Vector(), k.Vectors(4)
	byteSquare{
		Kernel: k, rows: Lanes, columns: len(columns) * Lanes, runs: 1,
		sum: func(sums []V, a, b R) {
			k.Load(values, Bytes, a, 0)
			for i, column := range columns {
				k.Load(column, Bytes, b, i*Bytes)
				for row := range Lanes {
					k.ByLane(SDOTLane, sums[row*len(columns)+i], column, values, row)
				}
			}
		},
		take: func(_ V, sums []V, row, vector int) V { return sums[row*len(columns)+vector] },
	}.write()
}

// addByteMatrixProduct uses SMMLA, whose registers each hold two rows or columns, and whose sums two by two.
func addByteMatrixProduct(k *Kernel) {
	const pairs = 4
	rows, columns := k.Vectors(pairs), k.Vectors(pairs)
	byteSquare{
		Kernel: k, rows: 2 * pairs, columns: 2 * pairs, runs: 2,
		sum: func(sums []V, a, b R) {
			for i := range pairs {
				k.Load(rows[i], Bytes, a, i*Bytes)
				k.Load(columns[i], Bytes, b, i*Bytes)
			}
			for i, sum := range sums {
				k.Do(SMMLA, sum, rows[i/pairs], columns[i%pairs])
			}
		},
		take: func(dst V, sums []V, row, vector int) V {
			left := row/2*pairs + 2*vector
			k.Do([]Op{ZIP1Halves, ZIP2Halves}[row%2], dst, sums[left], sums[left+1])
			return dst
		},
	}.write()
}

func writeByteKernels(f *File) {
	f.Function("toBytesNEON", listing.ToBytesSignature, toBytes(false))
	f.Function("toBytesI8MM", listing.ToBytesSignature, toBytes(true))
	f.Function("addByteProductNEON", listing.ByteProductSignature, addByteProduct)
	f.Function("addByteProductI8MM", listing.ByteProductSignature, addByteMatrixProduct)
}
