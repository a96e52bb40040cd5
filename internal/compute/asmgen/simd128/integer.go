package main

import (
	"math"

	. "github.com/zenlm/zq/internal/compute/asmgen/wasm"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// integerKernel multiplies a quantized panel, four rows at a time. SIMD128 has products only of
// 16-bit lanes, so a step takes two: one of its even columns and one of its odd.
type integerKernel struct {
	kernel
	panel.Layout
	tokens int
	// The current rows of the current block, in arrays whose items take 1, 2 and 4 bytes.
	bytes, int16s, words Local
}

func integerProduct(f kernel, layout panel.Layout, tokens int) {
	k := integerKernel{kernel: f, Layout: layout, tokens: tokens}
	for _, out := range k.outputs(tokens) {
		for offset := 0; offset < 4*panel.Rows; offset += Bytes {
			k.Do(Store(out, offset, Words(0)))
		}
	}
	weights, input := k.argument["weights"], k.argument["input"]
	k.Loop(k.argument["blocks"], 1, func() {
		k.expand()
		out := k.outputs(tokens)
		k.bytes, k.int16s, k.words = k.Let(Integer, weights), k.Let(Integer, weights), k.Let(Integer, weights)
		k.Loop(Int(panel.Rows), Lanes, func() {
			for token, share := range k.block() {
				k.Do(Store(out[token], 0, FAdd(Load(out[token], 0), share)))
			}
			k.Advance(Lanes, k.bytes)
			k.Advance(2*Lanes, k.int16s)
			k.Advance(Bytes, append(out, k.words)...)
		})
		k.Advance(k.Bytes, weights)
		k.Advance(tokens*k.InputBytes, input)
	})
}

// unmasked reports whether a lane of two codes is positive. It is then even + 256 × odd, so it
// can stand for the even code if the odd one's input takes the excess off again.
func (k *integerKernel) unmasked() bool { return k.Largest <= math.MaxInt8 }

// expand writes the block's inputs to scratch: for every 16 columns, the even ones as 16-bit
// numbers and then the odd ones.
func (k *integerKernel) expand() {
	input, scratch := k.Let(Integer, k.argument["input"]), k.Let(Integer, k.argument["scratch"])
	k.Loop(Int(k.Size), panel.Unit, func() {
		for token := range k.tokens {
			for column := 0; column < panel.Unit; column += Bytes {
				codes := k.Let(Vector, Load(input, token*k.InputBytes+column))
				raised, odd := k.Let(Vector, ShiftLeft16(codes, Int(8))), ShiftSigned16(codes, Int(8))
				if k.unmasked() {
					odd = Subtract16(odd, raised)
				}
				at := 2 * (token*k.Size + column)
				k.Do(Store(scratch, at, ShiftSigned16(raised, Int(8))), Store(scratch, at+Bytes, odd))
			}
		}
		k.Advance(panel.Unit, input)
		k.Advance(2*panel.Unit, scratch)
	})
}

// block returns what the block adds to each token's outputs.
func (k *integerKernel) block() (shares []Code) {
	var totals []Local
	if k.Groups() == 1 {
		totals = k.group(k.words, k.argument["scratch"], k.argument["input"], 0)
	} else {
		totals = k.scaledGroups()
	}
	step, input := k.factor(0), k.argument["input"]
	if k.Shift > 0 {
		k.Set(step, FMultiply(step, Floats(k.Unit())))
	}
	var dMin Local
	if k.HasMin {
		dMin = k.factor(k.DMinAt)
	}
	for token, total := range totals {
		share, scale := FMultiply(ToFloat(total), step), LoadSplat(input, token*k.InputBytes+k.InputScaleAt)
		if k.Sums == panel.Int16Sums {
			share = FSubtract(share, FMultiply(ToFloat(k.minProduct(token)), dMin))
		}
		share = FMultiply(share, scale)
		if k.Sums == panel.ScaledSum {
			share = FSubtract(share, FMultiply(LoadSplat(input, token*k.InputBytes+k.SumsAt), dMin))
		}
		shares = append(shares, share)
	}
	return shares
}

func (k *integerKernel) factor(offset int) Local {
	if k.BF16Scale {
		return k.Let(Vector, fromBF16(k.int16s, offset))
	}
	return k.Let(Vector, k.halves(k.int16s, offset))
}

// scaledGroups returns each token's sum of the groups' products, each times its scale.
func (k *integerKernel) scaledGroups() (totals []Local) {
	for range k.tokens {
		totals = append(totals, k.Let(Vector, Words(0)))
	}
	groups, scales := panel.Unit/k.Group, k.Let(Integer, k.bytes) // in a unit
	if k.Nibbles {
		k.Set(scales, k.int16s)
	}
	codes := k.Let(Integer, k.words)
	scratch, sums := k.Let(Integer, k.argument["scratch"]), k.Let(Integer, k.argument["input"])
	k.Loop(Int(k.Size), panel.Unit, func() {
		for g := range groups {
			products, scale := k.group(codes, scratch, sums, g), signedBytes(scales, k.ScaleAt(g, 0))
			if k.Nibbles {
				scale = And(ShiftRight(LoadBytes(scales, k.MinAt(g&^1, 0)), Int(g%2*16)), Words(15))
			}
			scale = k.Let(Vector, scale)
			for token, total := range totals {
				k.Set(total, Add(total, Multiply(products[token], scale)))
			}
		}
		k.Advance(k.UnitBytes, codes)
		k.Advance(2*panel.Unit, scratch)
		k.Advance(4*groups, sums)
		k.Advance(groups*panel.Rows, scales)
	})
	return totals
}

// minProduct is the sum over the block of Mins × a token's input sums.
func (k *integerKernel) minProduct(token int) Code {
	total := Words(0)
	for g := 0; g < k.Groups(); g += 2 {
		mins := LoadBytes(k.int16s, k.MinAt(g, 0))
		if k.Nibbles {
			mins = ShiftRight16(mins, Int(4))
		}
		total = Add(total, Dot(mins, LoadSplat(k.argument["input"], token*k.InputBytes+k.SumsAt+2*g)))
	}
	return total
}

// group returns each token's sum of level × input over group g of a unit.
func (k *integerKernel) group(codes, scratch, sums Local, g int) (products []Local) {
	for token := range k.tokens {
		start := Words(0)
		if k.Sums == panel.Offsets {
			start = LoadSplat(sums, token*k.InputBytes+k.SumsAt+4*g)
		}
		products = append(products, k.Let(Vector, start))
	}
	for step := g * k.Group / 4; step < (g+1)*k.Group/4; step++ {
		even := k.Let(Vector, k.levels(codes, step))
		odd := k.Let(Vector, ShiftRight16(even, Int(8)))
		if !k.unmasked() {
			k.Set(even, And(even, Words(0x00ff00ff)))
		}
		for token, sum := range products {
			at := 2*token*k.Size + step/Lanes*2*Bytes + step%Lanes*4
			k.Set(sum, Add(sum, Add(Dot(even, LoadSplat(scratch, at)), Dot(odd, LoadSplat(scratch, at+Bytes)))))
		}
	}
	return products
}

// levels loads one step's codes, as the unsigned bytes that are multiplied.
func (k *integerKernel) levels(codes Local, step int) (all Code) {
	for _, field := range k.Fields()[step] {
		part := Load(codes, k.CodesAt+field.Offset)
		if shift := field.Shift - field.Place; shift > 0 {
			part = ShiftRight(part, Int(shift))
		} else if shift < 0 {
			part = ShiftLeft(part, Int(-shift))
		}
		if field.Bits < 8 {
			part = And(part, Words(field.Mask))
		}
		if all != nil {
			part = Or(all, part)
		}
		all = part
	}
	if k.Table != nil {
		return Swizzle(Table(k.Table), all)
	}
	return all
}

// quantize rounds one token to input blocks.
func quantize(k kernel, l panel.Layout) {
	dst, x := k.argument["dst"], k.argument["x"]
	k.Loop(k.argument["blocks"], 1, func() {
		largest, values := k.Let(Vector, Floats(panel.LeastInput)), k.Let(Integer, x)
		k.Loop(Int(l.Size), width, func() {
			for offset := 0; offset < 4*width; offset += Bytes {
				k.Set(largest, Max(largest, FAbsolute(Load(values, offset))))
			}
			k.Advance(4*width, values)
		})
		largest = k.Fold(Max, largest)
		inverse, scale := k.Let(Vector, FDivide(Floats(127), largest)), k.Let(Vector, FDivide(largest, Floats(127)))
		k.Do(StoreWord(dst, l.InputScaleAt, FirstInteger(scale)))
		codes, sums := k.Let(Integer, dst), k.Let(Integer, dst)
		k.Loop(Int(l.Groups()), 1, func() {
			sum := k.Let(Vector, Words(0))
			for column := 0; column < l.Group; column += Bytes {
				var q []Local
				for i := range 4 {
					scaled := FMultiply(Load(x, 4*column+i*Bytes), inverse)
					q = append(q, k.Let(Vector, Subtract(FAdd(scaled, rounder), rounder)))
					k.Set(sum, Add(sum, q[i]))
				}
				k.Do(Store(codes, column, NarrowTo8(NarrowTo16(q[0], q[1]), NarrowTo16(q[2], q[3]))))
			}
			sum = k.Fold(Add, sum)
			switch l.Sums {
			case panel.Offsets:
				k.Do(StoreWord(sums, l.SumsAt, Times(FirstInteger(sum), Int(-l.Bias))))
			case panel.ScaledSum:
				k.Do(StoreWord(sums, l.SumsAt, FirstInteger(FMultiply(ToFloat(sum), scale))))
			case panel.Int16Sums:
				k.Do(StoreInt16(sums, l.SumsAt, FirstInteger(sum)))
			}
			k.Advance((l.InputBytes-l.SumsAt)/l.Groups(), sums)
			k.Advance(l.Group, codes)
			k.Advance(4*l.Group, x)
		})
		k.Set(dst, Plus(dst, k.argument["stride"]))
	})
}
