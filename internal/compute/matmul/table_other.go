//go:build !amd64 && !arm64 && !simd128

package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

var generated map[simd.Level]map[gguf.Type]kernels

var pairedKernels, int16Kernels kernels
