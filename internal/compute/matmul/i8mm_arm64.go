package matmul

import "github.com/zenlm/zq/internal/compute/simd"

// ifI8MM picks one of two kernels for the generated table.
func ifI8MM[Kernel any](with, without Kernel) Kernel {
	if simd.HasI8MM() {
		return with
	}
	return without
}
