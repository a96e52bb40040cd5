package engine

import (
	"testing"

	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/job"
)

func TestGPULayersDoNotCountTheHead(t *testing.T) {
	c := Choice{Route: Route{GPUs: []llamacpp.GPU{{Kind: "vulkan"}}}, Spec: &arch.Spec{Layers: 30}}
	for layers, want := range map[int]int{0: 0, 1: 2, 10: 11, 30: 31, 99: 31} {
		o, err := llamaOptions(nil, c, job.Settings{Device: "vulkan", GPULayers: &layers})
		if err != nil || o.GPUBlocks != want {
			t.Errorf("--gpu-layers %d gives llama.cpp %d, not %d: %v", layers, o.GPUBlocks, want, err)
		}
	}
}
