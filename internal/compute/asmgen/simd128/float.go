package main

import (
	"github.com/zenlm/zq/gguf"
	. "github.com/zenlm/zq/internal/compute/asmgen/wasm"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// tileTokens is the size of the largest tile.
const tileTokens = 4

// outputs returns a pointer into out for each token.
func (k kernel) outputs(tokens int) (all []Local) {
	for token := range tokens {
		all = append(all, k.Let(Integer, Plus(k.argument["out"], Times(k.argument["stride"], Int(4*token)))))
	}
	return all
}

// halves loads four, without ever making a subnormal float, which is slow. An infinity or a
// NaN comes out as a finite number of at least 65,536.
func (k kernel) halves(address Code, offset int) Code {
	bits := k.Let(Vector, ShiftLeft(LoadInt16(address, offset), Int(13)))
	normal := k.Let(Vector, Add(And(bits, Words(0x0fffe000)), Words((127-15)<<23)))
	return Or(FMin(normal, FSubtract(FAdd(normal, normal), Floats(0x1p-14))), And(bits, Words(1<<31)))
}

func fromBF16(address Code, offset int) Code { return ShiftLeft(LoadInt16(address, offset), Int(16)) }

func signedBytes(address Code, offset int) Code {
	return ExtendTo32(ExtendTo16(LoadLane(address, offset)))
}

// floatProduct keeps eight vectors of sums, and makes as many passes as cover the rows.
func floatProduct(k kernel, t gguf.Type, tokens int) {
	vectors, size, columnBytes := panel.Rows/Lanes/tokens, t.RowBytes(1), t.RowBytes(panel.Rows)
	if t == gguf.I8 {
		columnBytes = panel.ScaledColumnBytes
	}
	out, firstRow := k.outputs(tokens), k.Let(Integer, k.argument["weights"])
	k.Loop(Int(panel.Rows), vectors*Lanes, func() {
		var sums []Local // [token][vector]
		for i := range tokens * vectors {
			sums = append(sums, k.Let(Vector, Load(out[i/vectors], i%vectors*Bytes)))
		}
		rows := k.Let(Integer, firstRow)
		column, input := k.Let(Integer, k.argument["weights"]), k.Let(Integer, k.argument["input"])
		weights := func(offset int) Code {
			switch t {
			case gguf.F16:
				return k.halves(rows, offset)
			case gguf.BF16:
				return fromBF16(rows, offset)
			case gguf.I8:
				return FMultiply(ToFloat(signedBytes(rows, offset)), LoadSplat(column, panel.Rows))
			}
			return Load(rows, offset)
		}
		k.Loop(k.argument["blocks"], 1, func() {
			k.Loop(Int(panel.Unit), 1, func() {
				var x []Local
				for token := range tokens {
					x = append(x, k.Let(Vector, LoadSplat(input, token*4*panel.Unit)))
				}
				for vector := range vectors {
					w := k.Let(Vector, weights(vector*Lanes*size))
					for token := range tokens {
						sum := sums[token*vectors+vector]
						k.Set(sum, FAdd(sum, FMultiply(w, x[token])))
					}
				}
				k.Advance(columnBytes, rows, column)
				k.Advance(4, input)
			})
			k.Advance((tokens-1)*4*panel.Unit, input)
		})
		for i, sum := range sums {
			k.Do(Store(out[i/vectors], i%vectors*Bytes, sum))
		}
		k.Advance(vectors*Bytes, out...)
		k.Advance(vectors*Lanes*size, firstRow)
	})
}
