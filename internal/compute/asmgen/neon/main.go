// Command neon generates the arm64 assembly of packages simd and matmul. Its kernels
// read the same panels as those for x86, and need the dot product instructions.
package main

import (
	"flag"
	"fmt"
	"path/filepath"

	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

var root = flag.String("root", "..", "the folder that holds the two packages")

type kernel struct {
	name string
	body func(*Kernel)
}

var encoderKernels = []kernel{
	{"try", try(newRange)},
	{"tryLadder", try(newLadder)},
	{"feed", feed(newRange)},
	{"feedLadder", feed(newLadder)},
	{"refitStep", refitStep},
	{"summarize", summarize},
	{"weigh", weigh},
	{"spread", spread},
	{"nearestOfEight", nearest(8, 3)},
	{"nearestOfFour", nearest(4, 8)},
	{"signs", signs},
	{"keepBetter", keepBetter},
	{"settle", settle},
}

func main() {
	flag.Parse()
	var vectors File
	for _, k := range vectorKernels {
		vectors.Function(k.name+"Vector", listing.VectorSignatures[k.name], k.body)
	}
	for _, k := range encoderKernels {
		vectors.Function(k.name+"Vector", listing.EncoderSignatures[k.name], k.body)
	}
	writeByteKernels(&vectors)
	simd, matmul := filepath.Join(*root, "simd"), filepath.Join(*root, "matmul")
	vectors.Write("simd", filepath.Join(simd, "vector_arm64.s"), filepath.Join(simd, "table_arm64.go"), "", "")

	var products File
	levels := []listing.Level{{Name: "NEON", Formats: writeProducts(&products)}}
	paired := listing.Kernels{Quantize: pairer(&products), Stored: levels[0].Formats[0].Stored} // that of F32
	for _, shape := range floatTiles {
		paired.Tiles = append(paired.Tiles, listing.Tile{Tokens: shape.tokens, Name: pairProduct(&products, shape)})
	}
	table := listing.Source(levels, paired, listing.Kernels{})
	products.Write("matmul", filepath.Join(matmul, "product_arm64.s"), filepath.Join(matmul, "table_arm64.go"),
		listing.Imports, table)
}

var (
	single     = tile{vectors: panel.Rows / Lanes, tokens: 1}
	integers   = tile{vectors: 2, tokens: 4}
	floatTiles = []tile{single, {vectors: single.vectors, tokens: 2}, {vectors: 4, tokens: 4}}
)

func writeProducts(f *File) (all []listing.Kernels) {
	for _, t := range listing.FloatTypes {
		k := listing.Kernels{Type: t, Stored: listing.Stored{Transpose: transposer(f, t)}}
		for _, shape := range floatTiles {
			k.Tiles = append(k.Tiles, listing.Tile{Tokens: shape.tokens, Name: floatProduct(f, t, shape)})
		}
		all = append(all, k)
	}
	for _, format := range quantblock.Readable() {
		t, layout := format.Type, panel.Of(format.Grid)
		k := listing.Kernels{Type: t, Quantize: quantizer(f, t, layout)}
		k.Transpose = transposer(f, t)
		for _, shape := range []tile{single, integers} {
			name := integerProduct(f, "product", t, layout, shape, false)
			k.Tiles = append(k.Tiles, listing.Tile{Tokens: shape.tokens, Name: name})
		}
		wide := layout.Wide()
		wide.Bias = 0 // the widener takes it off
		product, widen := "nil", "nil"
		if layout.Bits < 8 {
			product = integerProduct(f, "productWide", t, wide, integers, false)
			widen = widener(f, "widen", t, layout, false)
		}
		const choice = "ifI8MM(%s, %s)"
		product = fmt.Sprintf(choice, integerProduct(f, "productI8MM", t, wide, integers, true), product)
		k.Wide = listing.Tile{Tokens: integers.tokens, Name: product}
		k.Widen = fmt.Sprintf(choice, widener(f, "widenI8MM", t, layout, true), widen)
		all = append(all, k)
	}
	return all
}
