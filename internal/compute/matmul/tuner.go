package matmul

import (
	"math"
	"math/bits"
	"time"

	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// A product of a few tokens waits for memory. On some processors, and for some formats,
// prefetching then gets in the way of the hardware's own, and costs a quarter of the
// speed. So the first products of each kind try both ways. No result depends on it.
const (
	tunedTokens = 4
	tunedBytes  = 1 << 20 // a smaller product tells too little
	trials      = 128
)

type tuners map[tunerKey]*tuner

type tunerKey struct {
	kernels *kernels
	tokens  int
}

type tuner struct {
	tried int
	lead  float64 // of prefetching: the sum of the logarithms of its rates, less the other way's
}

// prefetches returns the way for the next product. The trials follow the Thue-Morse
// sequence, which gives each way its share of a block's products, whatever their order.
func (t *tuner) prefetches() bool {
	if t.tried < trials {
		return bits.OnesCount(uint(t.tried))%2 == 0
	}
	return t.lead > 0
}

func (t *tuner) record(rate float64) {
	if t.prefetches() {
		t.lead += math.Log(rate)
	} else {
		t.lead -= math.Log(rate)
	}
	t.tried++
}

// run calls a product, which reads some bytes of weights, with how far ahead to prefetch.
func (all tuners) run(in *input, bytes int, product func(ahead int)) (trial bool) {
	if in.padded > tunedTokens || bytes < tunedBytes {
		product(panel.Ahead)
		return false
	}
	key := tunerKey{in.kernels, in.padded}
	if all[key] == nil {
		all[key] = &tuner{}
	}
	t, ahead, start := all[key], 0, time.Now()
	if t.prefetches() {
		ahead = panel.Ahead
	}
	product(ahead)
	trial = t.tried < trials
	if trial {
		t.record(float64(bytes) / float64(max(1, time.Since(start))))
	}
	return trial
}
