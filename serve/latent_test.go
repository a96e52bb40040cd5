package serve

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// The blocks of version 1 are from the release that stored each latent vector twice.
func TestLatentBlocksOfEachVersionStillOpen(t *testing.T) {
	if testenv.Engine() == "llama" {
		t.Skip("llama.cpp's pages are its own")
	}
	defer simd.Use(simd.Current())
	simd.Use(simd.Go) // a block's name covers the kernel level
	model := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v3"})
	request := greedy(strings.Repeat("0123456789abcdef", 4), 1)
	for _, kvType := range []string{"f16", "q8_0"} {
		o := Options{DiskFolder: t.TempDir(), KVType: kvType}
		s := start(t, o, model)
		cold := s.call(completions, request)
		s.stop()
		path := blockFiles(o.DiskFolder)[0]
		written := len(testenv.ReadFile(t, path))
		for _, version := range []int{1, 3} {
			block := testenv.ReadFile(t, fmt.Sprintf("testdata/latent-%s-version-%d.kv", kvType, version))
			if version == 1 && written > len(block)*3/4 {
				t.Errorf("%s: a block has %d bytes, and had %d", kvType, written, len(block))
			}
			testenv.Must(t, os.WriteFile(path, block, 0o600))
			s = start(t, o, model)
			got := s.call(completions, request)
			s.stop()
			// Elsewhere Go fuses products and sums, and so computes other bits than the files have.
			if got.cached() != 63 || runtime.GOARCH == "amd64" && got.bits() != cold.bits() {
				t.Errorf("%s, version %d: %d tokens are cached, or the answer differs", kvType, version, got.cached())
			}
		}
	}
}
