// Command product generates the assembly of package matrix: for each format and
// level, a product for one token, a product for a tile of tokens, and their helpers.
package main

import (
	"flag"
	"fmt"
	"strings"

	. "github.com/mmcloughlin/avo/build"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	. "github.com/zenlm/zq/internal/generate/x86"
	"github.com/zenlm/zq/internal/matrix/panel"
)

var table = flag.String("table", "", "the Go file that lists the kernels")

// The tiles that fill each level's registers.
var (
	integerTiles = map[Level]tile{AVX2: {vectors: 1, tokens: 4}, AVX512: {vectors: 2, tokens: 6}}
	floatTiles   = map[Level]tile{AVX2: {vectors: 2, tokens: 6}, AVX512: {vectors: 2, tokens: 12}}
)

func main() {
	// One instruction set serves both levels for the inputs, which are a small part of the work.
	quantizers := map[gguf.Type]string{}
	for _, format := range block.Readable() {
		quantizers[format.Type] = quantizer(format.Type, panel.Of(format.Grid))
	}

	var source strings.Builder
	source.WriteString(`package matrix

import (
"github.com/zenlm/zq/gguf"
"github.com/zenlm/zq/internal/simd"
)

var generated = map[simd.Level]map[gguf.Type]kernels{
`)
	for _, level := range Levels {
		fmt.Fprintf(&source, "simd.%s: {\n", level.Name)
		single := tile{vectors: panel.Rows / level.Lanes, tokens: 1}
		for _, t := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16} {
			many := floatTiles[level]
			fmt.Fprintf(&source, "gguf.%s: {one: %s, tile: %s, onward: %s, tileTokens: %d},\n", t,
				floatProduct(level, "product", t, single), floatProduct(level, "product", t, many), floatProduct(level, "onward", t, many), many.tokens)
		}
		for _, format := range block.Readable() {
			t, layout, many := format.Type, panel.Of(format.Grid), integerTiles[level]
			fmt.Fprintf(&source, "gguf.%s: {one: %s, tile: %s, tileTokens: %d, quantize: %s",
				t, integerProduct(level, t, layout, single), integerProduct(level, t, layout.Wide(), many), many.tokens, quantizers[t])
			if layout.Bits < 8 {
				fmt.Fprintf(&source, ", widen: %s", widener(level, t, layout))
			}
			source.WriteString("},\n")
		}
		source.WriteString("},\n")
	}
	many := floatTiles[AVX512]
	fmt.Fprintf(&source, "}\n\nvar pairedKernels = kernels{one: %s, tile: %s, onward: %s, tileTokens: %d, quantize: %s}\n",
		pairProduct("product", tile{vectors: many.vectors, tokens: 1}), pairProduct("product", many), pairProduct("onward", many), many.tokens, pairer())
	Generate()
	WriteTable(*table, source.String())
}

// title spells a type for a function's name.
func title(t gguf.Type) string { return strings.ReplaceAll(t.String(), "_", "") }
