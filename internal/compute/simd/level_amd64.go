package simd

import "golang.org/x/sys/cpu"

// Levels returns the levels that this processor runs, slowest first.
func Levels() []Level {
	levels := []Level{Go}
	// Every processor with AVX2 and FMA also has F16C, which x/sys/cpu does not report.
	if x := &cpu.X86; x.HasAVX2 && x.HasFMA {
		levels = append(levels, AVX2)
		if x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL && x.HasAVX512VNNI {
			levels = append(levels, AVX512)
		}
	}
	return levels
}

var hasBF16 = cpu.X86.HasAVX512BF16

func toBytes(dst, x *float32, rows, stride int) { toBytesAVX512(dst, x, rows, stride) }
func addByteProduct(out, a, b *float32, n int)  { addByteProductAVX512(out, a, b, n) }
