//go:build !amd64 && !arm64 && !simd128

package matrix

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/simd"
)

var generated map[simd.Level]map[gguf.Type]kernels

var pairedKernels, shortKernels kernels
