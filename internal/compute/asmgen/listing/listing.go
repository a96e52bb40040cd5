// Package listing writes the table through which package matmul finds the kernels that a generator
// made.
package listing

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// ProductSignature is that of matmul's type product.
const ProductSignature = "(weights, input *byte, blocks int, out *float32, stride, ahead int)"

// The signatures of the kernels that read stored rows: see matmul's type kernels.
const (
	TransposeSignature = "(dst, stored *byte, blocks, rowBytes, ahead int)"
	DirectSignature    = "(stored, input *byte, blocks int, out *float32, stride, ahead int)"
)

// Imports is what Source needs.
const Imports = `
import (
"github.com/zenlm/zq/gguf"
"github.com/zenlm/zq/internal/compute/quantblock"
"github.com/zenlm/zq/internal/compute/simd"
)
`

// FloatTypes multiply float32 inputs.
var FloatTypes = []gguf.Type{gguf.F32, gguf.F16, gguf.BF16, gguf.I8}

// Tile names a product for some tokens.
type Tile struct {
	Tokens int
	Name   string
}

func (t Tile) String() string { return fmt.Sprintf("{%d, %s}", t.Tokens, cmp.Or(t.Name, "nil")) }

// Kernels names the functions of one format, as in matmul's type kernels.
type Kernels struct {
	Type            gguf.Type
	Tiles           []Tile
	Wide            Tile
	Widen, Quantize string
	Stored
}

// Stored names the functions that read a format's stored rows.
type Stored struct {
	Transpose, Expand, Narrow string
	Direct                    []Tile
}

func join(all []Tile) string {
	var tiles []string
	for _, t := range all {
		tiles = append(tiles, t.String())
	}
	return "[]tile{" + strings.Join(tiles, ", ") + "}"
}

func (k Kernels) String() string {
	fields := "tiles: " + join(k.Tiles)
	if k.Widen != "" {
		fields += fmt.Sprintf(", wide: tile%s, widen: %s", k.Wide, k.Widen)
	}
	for _, field := range [][2]string{
		{"quantize", k.Quantize}, {"transpose", k.Transpose},
		{"expand", k.Expand}, {"narrow", k.Narrow},
	} {
		if field[1] != "" {
			fields += ", " + field[0] + ": " + field[1]
		}
	}
	if k.Direct != nil {
		fields += ", direct: " + join(k.Direct)
	}
	return "{" + fields + "}"
}

// Level is the kernels for one of package simd's levels.
type Level struct {
	Name    string
	Formats []Kernels
}

// Source returns the declarations of the table, and of the products in bfloat16 and in 16-bit integers.
func Source(levels []Level, paired, int16s Kernels) string {
	var source strings.Builder
	source.WriteString("\nvar generated = map[simd.Level]map[gguf.Type]kernels{\n")
	for _, level := range levels {
		fmt.Fprintf(&source, "simd.%s: {\n", level.Name)
		for _, k := range level.Formats {
			name := strings.Replace("gguf."+k.Type.String(), "gguf.DELTA", "quantblock.Delta", 1)
			fmt.Fprintf(&source, "%s: %s,\n", name, k)
		}
		source.WriteString("},\n")
	}
	fmt.Fprintf(&source, "}\n\nvar pairedKernels = kernels%s\n\nvar int16Kernels = kernels%s\n", paired, int16s)
	return source.String()
}

// Title spells a type for a function's name.
func Title(t gguf.Type) string { return strings.ReplaceAll(t.String(), "_", "") }
