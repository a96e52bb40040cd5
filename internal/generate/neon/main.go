// Command neon generates the arm64 assembly of packages simd and matrix. Its kernels
// read the same panels as those for x86, and need the dot product instructions.
package main

import (
	"flag"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	. "github.com/zenlm/zq/internal/generate/arm"
	"github.com/zenlm/zq/internal/matrix/panel"
)

var root = flag.String("root", "..", "the folder that holds the two packages")

func main() {
	flag.Parse()
	var vectors File
	for _, k := range vectorKernels {
		vectors.Function(k.name+"Vector", k.signature, k.body)
	}
	vectors.Write("simd", filepath.Join(*root, "simd", "vector_arm64.s"), filepath.Join(*root, "simd", "table_arm64.go"), "", "")

	const imports = "\nimport (\n\"github.com/zenlm/zq/gguf\"\n\"github.com/zenlm/zq/internal/simd\"\n)\n"
	var products File
	table := productTable(&products)
	products.Write("matrix", filepath.Join(*root, "matrix", "product_arm64.s"), filepath.Join(*root, "matrix", "table_arm64.go"), imports, table)
}

func productTable(f *File) string {
	var table strings.Builder
	table.WriteString("\nvar pairedKernels kernels\n\nvar generated = map[simd.Level]map[gguf.Type]kernels{\nsimd.NEON: {\n")
	single, floats, integers := tile{vectors: panel.Rows / Lanes, tokens: 1}, tile{vectors: 4, tokens: 4}, tile{vectors: 2, tokens: 4}
	for _, t := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16} {
		fmt.Fprintf(&table, "gguf.%s: {one: %s, tile: %s, onward: %s, tileTokens: %d},\n", t,
			floatProduct(f, "product", t, single), floatProduct(f, "product", t, floats), floatProduct(f, "onward", t, floats), floats.tokens)
	}
	for _, format := range block.Readable() {
		t, layout := format.Type, panel.Of(format.Grid)
		wide, widen := layout, "nil"
		if layout.Bits < 8 {
			wide, widen = layout.Wide(), widener(f, t, layout)
			wide.Bias = 0 // the widener takes it off
		}
		fmt.Fprintf(&table, "gguf.%s: {one: %s, tile: %s, tileTokens: %d, quantize: %s, widen: %s},\n", t,
			integerProduct(f, t, layout, single), integerProduct(f, t, wide, integers), integers.tokens, quantizer(f, t, layout), widen)
	}
	return table.String() + "},\n}\n"
}

// title spells a type for a function's name.
func title(t gguf.Type) string { return strings.ReplaceAll(t.String(), "_", "") }
