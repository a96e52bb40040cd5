package matmul

import (
	"golang.org/x/sys/cpu"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// permuted returns the lookups that hold a type's whole codebook in registers, or nil if there are none.
func permuted(level simd.Level, t gguf.Type) *kernels {
	if level != simd.AVX512 || t != gguf.IQ2_XXS || !cpu.X86.HasAVX512VBMI {
		return nil
	}
	return permutedKernels
}
