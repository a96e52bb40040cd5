//go:build !amd64

package matmul

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

func permuted(simd.Level, gguf.Type) *kernels { return nil }
