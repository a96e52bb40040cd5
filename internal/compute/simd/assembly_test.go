package simd_test

import (
	"os"
	"regexp"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
)

// An SSE instruction among AVX ones gives the right result, but can cost more than a short kernel's whole work.
func TestAssemblyHasNoSSE(t *testing.T) {
	sse := regexp.MustCompile(`(?m)^\t[A-UW-Z].*\bX\d+\b.*$`)
	for _, path := range []string{"vector_amd64.s", "../matmul/product_amd64.s"} {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if line := sse.Find(text); line != nil {
			t.Errorf("%s has an SSE instruction: %s", path, line)
		}
	}
}

func BenchmarkShortRun(b *testing.B) {
	x := make([]float32, simd.RunWidth)
	for b.Loop() {
		simd.Affine(x, x, 0, simd.Sum(x))
	}
}
