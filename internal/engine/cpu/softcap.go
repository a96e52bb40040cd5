package cpu

import "github.com/zenlm/zq/internal/compute/simd"

const cappedPerTask = 1 << 14

type capRound struct {
	runner *Runner
	logits []float32
	limit  float32
}

func (t *capRound) Task(thread, index int) {
	first := index * cappedPerTask
	own := t.logits[first:min(len(t.logits), first+cappedPerTask)]
	simd.SoftCap(own, t.limit, t.runner.Scratch(thread, simd.SoftCapScratch))
}

// SoftCap is simd.SoftCap on all threads. A limit of 0 changes nothing.
func (r *Runner) SoftCap(logits []float32, limit float32) {
	if limit == 0 {
		return
	}
	r.scratch.capping = capRound{r, logits, limit}
	r.Pool.Do((len(logits)+cappedPerTask-1)/cappedPerTask, &r.scratch.capping)
	r.scratch.capping = capRound{}
}
