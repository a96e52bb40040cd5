package kld

import (
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
)

// sharedQueue returns the first model's queue if all their heads are on one GPU. The logits are then compared there.
func (r *run) sharedQueue() *gpu.Queue {
	for _, m := range r.models {
		if m.Queue() == nil || m.Queue().GPU != r.models[0].Queue().GPU {
			return nil
		}
	}
	return r.models[0].Queue()
}

func (l *live) gpuLogits(sample, first, count int) (gpu.Memory, error) {
	return l.Native().LogitsOnGPU(l.states[sample][first*l.Spec.Width:][:count*l.Spec.Width])
}

// sliceOnGPU is slice for logits that never leave the GPU.
func (r *run) sliceOnGPU(q *gpu.Queue, index, first int, targets []int32, scores [][]tokenScore) (err error) {
	vocabulary := r.models[0].Spec.Vocabulary
	var base gpu.Memory
	if l, ok := r.base.(*live); ok && l.Queue() != nil && l.Queue().GPU == q.GPU {
		base, err = l.gpuLogits(index, first, len(targets))
	} else if r.base != nil {
		r.baseLogits = matmul.Grow(r.baseLogits, len(targets)*vocabulary)
		err = r.base.logits(index, first, r.baseLogits)
		base = q.Fill(&r.gpuBase, r.baseLogits)
	}
	for i := 0; err == nil && i < len(r.models); i++ {
		var logits gpu.Memory
		logits, err = r.models[i].gpuLogits(index, first, len(targets))
		if err != nil {
			break
		}
		if r.base == nil {
			base = logits
		}
		for row, s := range q.Compare(logits, base, targets, vocabulary) {
			scores[i][first+row] = tokenScore{loss: s.Loss}
			if r.base != nil {
				scores[i][first+row] = tokenScore{
					s.Loss, s.BaseLoss, max(0, s.Divergence), s.Top == s.BaseTop, int(s.Top), int(s.BaseTop),
				}
			}
		}
		err = q.Err()
	}
	return err
}
