// Command vector generates the assembly of package simd, whose Go twins say what
// each kernel computes.
package main

import (
	"flag"
	"fmt"
	"strings"

	. "github.com/mmcloughlin/avo/build"

	. "github.com/zenlm/zq/internal/generate/x86"
)

var table = flag.String("table", "", "the Go file that lists the kernels")

func main() {
	var source strings.Builder
	source.WriteString("package simd\n\nvar generated = map[Level]*kernels{\n")
	for _, level := range Levels {
		fmt.Fprintf(&source, "%s: {\n", level.Name)
		for _, k := range []struct {
			name, signature string
			body            func(*Kernel)
		}{
			{"add", "(dst, x *float32, n int)", combine(VADDPS)},
			{"multiply", "(dst, x *float32, n int)", combine(VMULPS)},
			{"addSquares", "(dst, x *float32, n int)", addSquares},
			{"affine", "(dst, x *float32, n int, shift, scale float32)", affine},
			{"dot", "(x, y *float32, n int) float32", dot},
			{"sum", "(x *float32, n int) float32", sum},
			{"magnitude", "(x *float32, n int) float32", magnitude},
			{"sigmoidGate", "(x *float32, n int, linear, cubic float32)", sigmoidGate},
			{"rotateAdjacent", "(x, cos, sin *float32, n int)", rotateAdjacent},
			{"rotateHalves", "(x, y, cos, sin *float32, n int)", rotateHalves},
			{"maximum", "(x *float32, runs, stride int) float32", maximum},
			{"exponentiate", "(x *float32, runs, stride int, shift, scale float32) float32", exponentiate},
			{"fromHalves", "(dst *float32, x *byte, n int)", widen(VCVTPH2PS)},
			{"fromBrains", "(dst *float32, x *byte, n int)", widen(LoadBrains)},
			{"toHalves", "(dst *byte, x *float32, n int)", toHalves},
			{"try", "(x, weights *float32, n int, trial *float32, low, high float32)", try},
			{"feed", "(x *float32, n int, weights, spread *float32, stride int, trial *float32, low, high float32)", feed},
			{"spread", "(x *float32, n int, errors, factors *float32)", spread},
			{"addProduct", "(out, a, b *float32, n int, factor float32)", addProduct},
		} {
			f, name := level.Begin(k.name, "func"+k.signature)
			k.body(f)
			f.End()
			fmt.Fprintf(&source, "%s: %s,\n", k.name, name)
		}
		source.WriteString("},\n")
	}
	Generate()
	WriteTable(*table, source.String()+"}\n")
}
