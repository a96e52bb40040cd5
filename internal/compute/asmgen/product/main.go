// Command product generates the assembly of package matmul: for each format and
// level, products for some numbers of tokens, and their helpers.
package main

import (
	"flag"

	. "github.com/mmcloughlin/avo/build"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/asmgen/stock"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

var table = flag.String("table", "", "the Go file that lists the kernels")

// Each level's tiles, of which the last fills its registers. Those of one token, and of
// few, let a product keep up with memory.
var (
	floatTiles = map[Level][]tile{
		AVX2:   {{4, 1}, {4, 2}, {2, 4}, {2, 6}},
		AVX512: {{2, 1}, {2, 2}, {2, 4}, {2, 8}, {2, 12}},
	}
	integerTiles = map[Level][]tile{AVX2: {{4, 1}, {1, 4}}, AVX512: {{2, 1}, {2, 2}, {2, 4}, {2, 8}}}
	wideTiles    = map[Level]tile{AVX2: {1, 4}, AVX512: {2, 6}}
	// leanWideTile loads less for each product, and fits where isLean holds.
	leanWideTile = tile{2, 3}
)

func tiles(shapes []tile, write func(tile) string) (all []listing.Tile) {
	for _, shape := range shapes {
		all = append(all, listing.Tile{Tokens: shape.tokens, Name: write(shape)})
	}
	return all
}

// storedKernels writes those that read GGUF's layouts. Loads and memory bound them, so AVX2 serves both levels.
func storedKernels() map[gguf.Type]listing.Stored {
	all := map[gguf.Type]listing.Stored{}
	for _, t := range listing.FloatTypes {
		all[t] = listing.Stored{Transpose: transposer(t)}
	}
	for _, format := range quantblock.Readable() {
		all[format.Type] = listing.Stored{Transpose: transposer(format.Type)}
		if stock.IsCodebook(format) {
			c := newCodebookFormat(format)
			all[format.Type] = listing.Stored{
				Expand: c.expander(), Narrow: c.narrower(), Direct: []listing.Tile{{Tokens: 1, Name: c.direct()}},
			}
		}
	}
	return all
}

func main() {
	// One instruction set serves both levels for the inputs, which are a small part of the work.
	quantizers := map[gguf.Type]string{}
	for _, format := range quantblock.Readable() {
		quantizers[format.Type] = quantizer(format.Type, panel.Of(format.Grid), plainInput)
	}
	stored := storedKernels()
	var (
		levels   []listing.Level
		permuted listing.Kernels
	)
	for _, level := range Levels {
		l := listing.Level{Name: level.Name}
		for _, t := range listing.FloatTypes {
			product := func(shape tile) string { return floatProduct(level, t, shape) }
			k := listing.Kernels{Type: t, Tiles: tiles(floatTiles[level], product), Stored: stored[t]}
			l.Formats = append(l.Formats, k)
		}
		for _, format := range quantblock.Readable() {
			t, layout := format.Type, panel.Of(format.Grid)
			k := listing.Kernels{Type: t, Quantize: quantizers[t], Stored: stored[t]}
			shape := wideTiles[level]
			if isLean(level, layout) {
				shape = leanWideTile
			}
			if staysInt16(level, layout) && layout.Sums == panel.Offsets {
				k.Quantize = quantizer(t, layout, int16Offsets)
			}
			k.Tiles = tiles(integerTiles[level], func(shape tile) string {
				return integerProduct(level, t, layout, shape, false)
			})
			if layout.Bits < 8 {
				k.Wide = listing.Tile{Tokens: shape.tokens, Name: integerProduct(level, t, layout, shape, true)}
				k.Widen = widener(level, t, layout)
			}
			if level == AVX512 && t == gguf.IQ2_XXS {
				permuted = permutedKernels(format, k.Wide)
			}
			l.Formats = append(l.Formats, k)
		}
		levels = append(levels, l)
	}
	paired := listing.Kernels{Tiles: tiles(floatTiles[AVX512], pairProduct), Quantize: pairer()}
	int16s := listing.Kernels{Tiles: tiles(floatTiles[AVX2], int16Product)}
	paired.Stored, int16s.Stored = stored[gguf.F32], stored[gguf.F32]
	Generate()
	source := listing.Source(levels, paired, int16s) + "\nvar permutedKernels = &kernels" + permuted.String() + "\n"
	WriteTable(*table, "package matmul\n"+listing.Imports+source)
}
