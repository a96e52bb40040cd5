package engine

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// llamaReserve is what a GPU keeps free for the KV cache and the buffers, as in llama.cpp's own fitting.
const llamaReserve = 1 << 30

// llamaOptions says where llama.cpp is to run a model.
func llamaOptions(src *source.Model, c Choice, s job.Settings) (llamacpp.Options, error) {
	o := llamacpp.Options{Threads: s.Threads, Pooling: int(c.Spec.Pooling), ShortContext: c.Spec.Rope.ShortContext}
	if c.GPUs == nil {
		return o, nil
	}
	o.GPUs, o.Split, o.ExpertsOnCPU = c.GPUs, strings.ToLower(s.SplitMode), s.CPUMoE
	blocks := min(*cmp.Or(s.GPULayers, new(math.MaxInt)), c.Spec.Layers)
	if blocks > 0 {
		o.GPUBlocks = blocks + 1 // llama.cpp counts the head as one
	}
	given := 0
	for _, blocks := range c.Blocks {
		o.Shares, given = append(o.Shares, float32(blocks)), given+blocks
	}
	switch {
	case given > blocks:
		return o, usageerr.Errorf("--device-map gives out %d blocks, but there are only %d for the GPUs", given, blocks)
	case given > 0: // the head goes with the last of them
		o.GPUBlocks = given + 1
		o.Shares[len(o.Shares)-1]++
	case s.CPUOffload || strings.EqualFold(s.Device, "auto"):
		o.GPUBlocks = min(o.GPUBlocks, blocksThatFit(src, c, s.CPUMoE))
	}
	return o, nil
}

// blocksThatFit counts the head, and then the blocks from the last.
func blocksThatFit(src *source.Model, c Choice, expertsOnCPU bool) (count int) {
	var room int64
	for _, g := range c.GPUs {
		room += g.FreeBytes - llamaReserve
	}
	sizes := make([]int64, c.Spec.Layers+1)
	for _, t := range src.Tensors {
		block := c.Spec.Layers
		_, _ = fmt.Sscanf(t.Name, "blk.%d.", &block) // the other tensors count as the head's
		if block >= 0 && block < len(sizes) && (!expertsOnCPU || !strings.Contains(t.Name, "exps.")) {
			sizes[block] += t.Bytes()
		}
	}
	for count < len(sizes) && sizes[len(sizes)-1-count] <= room {
		room -= sizes[len(sizes)-1-count]
		count++
	}
	return count
}
