package gputest

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/job"
)

func needGPU(b *testing.B) job.Settings {
	if target != "card" {
		b.Skip(`the stand-in's speed means nothing: use "make gpu-check"`)
	}
	return job.Settings{Device: "cuda"}
}

func BenchmarkKernels(b *testing.B) {
	options := kernelbench.Options{Settings: needGPU(b), Repetitions: 3}
	fmt.Print(report.Kernels(must(kernelbench.Run(b.Context(), options))))
}

func BenchmarkModel(b *testing.B) {
	settings, path := needGPU(b), filepath.Join(b.TempDir(), "random.gguf")
	for _, o := range []bench.Options{
		{Shape: "qwen3-4b", Type: "Q4_K_M", Save: path, Prompts: []int{512}, Decodes: []int{128}},
		{Model: path, Prompts: []int{0}, Decodes: []int{128}, Depths: []int{8192}},
		{Model: path, Prompts: []int{0}, Decodes: []int{128}, Streams: []int{32}},
	} {
		o.Settings = settings
		fmt.Print(report.Bench(must(bench.Run(b.Context(), o))))
	}
}
