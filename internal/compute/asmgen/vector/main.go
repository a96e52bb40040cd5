// Command vector generates the assembly of package simd, whose Go references say what
// each kernel computes.
package main

import (
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"

	. "github.com/mmcloughlin/avo/build"

	"github.com/zenlm/zq/internal/compute/asmgen/listing"
	. "github.com/zenlm/zq/internal/compute/asmgen/x86"
)

var table = flag.String("table", "",
	"the Go file that picks a level's kernel; those for other processors are written beside it")

type kernel struct {
	name, signature string
	body            func(*Kernel)
}

func shared(name string, body func(*Kernel)) kernel {
	return kernel{name, listing.VectorSignatures[name], body}
}

var kernels = []kernel{
	shared("add", combine(VADDPS)),
	shared("multiply", combine(VMULPS)),
	shared("addSquares", addSquares),
	shared("multiplyAdd", multiplyAdd),
	shared("affine", affine),
	shared("dot", dot),
	shared("sum", sum),
	shared("magnitude", magnitude),
	shared("sigmoidGate", sigmoidGate),
	shared("rotateAdjacent", rotateAdjacent),
	shared("rotateHalves", rotateHalves),
	shared("butterfly", butterfly),
	shared("hadamard", hadamard),
	shared("scan", scan(false)),
	shared("scanDelta", scan(true)),
	shared("maximum", maximum),
	shared("exponentiate", exponentiate),
	shared("fromHalves", widen(VCVTPH2PS)),
	shared("fromBF16", widen(LoadBF16)),
	shared("toHalves", toHalves),
	shared("addProduct", addProduct),
	shared("stream", stream),
	shared("spinIntegers", spinIntegers),
	shared("spinFloats", spinFloats),
}

func encoder(name string, body func(*Kernel)) kernel {
	return kernel{name, listing.EncoderSignatures[name], body}
}

var encoderKernels = []kernel{
	encoder("try", try(newRange)),
	encoder("tryLadder", try(newLadder)),
	encoder("feed", feed(newRange)),
	encoder("feedLadder", feed(newLadder)),
	encoder("refitStep", refitStep),
	encoder("summarize", summarize),
	encoder("weigh", weigh),
	encoder("spread", spread),
	encoder("nearestOfEight", nearest(8, 3)),
	encoder("nearestOfFour", nearest(4, 8)),
	encoder("signs", signs),
	encoder("keepBetter", keepBetter),
	encoder("settle", settle),
}

// Other processors do these in Go.
var x86Kernels = []kernel{
	{"transposeHalves", "(dst, src *byte, n, stride int)", transpose(2, VPUNPCKLWD, VPUNPCKHWD)},
	{"transposeWords", "(dst, src *byte, n, stride int, flip uint32)", transpose(4, VPUNPCKLDQ, VPUNPCKHDQ)},
}

// These have no counterpart at the other levels.
var pairKernels = map[Level][]kernel{
	AVX2: {
		{"toInt16", "(dst *int16, x *float32, n int, scale float32)", toInt16},
		{"scaleSums", "(sums, steps *float32, n int, step float32)", scaleSums},
		{"pairInt16", "(dst, a, b, scales *float32)", pairInt16},
		{"addInt16Product", "(out, a, b *float32, n int, aSteps, bSteps *float32)", addInt16Product},
	},
	AVX512: {
		{"toBytes", listing.ToBytesSignature, toBytes},
		{"addByteProduct", listing.ByteProductSignature, addByteProduct},
	},
}

var parameter = regexp.MustCompile(`(?:\(|, )(\w+)`)

// The levels are told apart by a branch, not by a table of functions, so that the
// compiler sees that no argument escapes.
func main() {
	const absent = " {\npanic(\"simd: this processor has no such kernel\")\n}\n"
	native := "package simd\n"
	plain := "//go:build !amd64 && !arm64 && !simd128\n\npackage simd\n"
	encoders := "//go:build !amd64 && !arm64\n\npackage simd\n"
	pairs := "//go:build !amd64\n\npackage simd\n"
	for i, k := range slices.Concat(kernels, encoderKernels, x86Kernels) {
		for _, level := range Levels {
			f, _ := level.Begin(k.name, "func"+k.signature)
			k.body(f)
			f.End()
		}
		var arguments []string
		for _, match := range parameter.FindAllStringSubmatch(k.signature, -1) {
			arguments = append(arguments, match[1])
		}
		call := func(level Level) string { return k.name + level.Name + "(" + strings.Join(arguments, ", ") + ")" }
		body := "if current == AVX512 {\nreturn %s\n}\nreturn %s"
		if strings.HasSuffix(k.signature, ")") {
			body = "if current == AVX512 {\n%s\n} else {\n%s\n}"
		}
		header := "\nfunc " + k.name + "Vector" + k.signature + " {\n"
		native += header + fmt.Sprintf(body, call(AVX512), call(AVX2)) + "\n}\n"
		switch stub := "\nfunc " + k.name + "Vector" + k.signature + absent; {
		case i < len(kernels):
			plain += stub
		case i < len(kernels)+len(encoderKernels):
			encoders += stub
		default:
			pairs += stub
		}
	}
	for _, level := range Levels {
		for _, k := range pairKernels[level] {
			f, name := level.Begin(k.name, "func"+k.signature)
			k.body(f)
			f.End()
			if level == AVX2 { // simd picks among the kernels for bytes by processor
				pairs += "\nfunc " + name + k.signature + absent
			}
		}
	}
	Generate()
	WriteTable(*table, native)
	WriteTable(strings.Replace(*table, "_amd64", "_other", 1), plain)
	WriteTable(strings.Replace(*table, "_amd64", "_encoders_other", 1), encoders)
	WriteTable(strings.Replace(*table, "_amd64", "_pairs_other", 1), pairs)
}
