package kld

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func logSoftmax(logits []float32) []float64 {
	largest, total := float64(slices.Max(logits)), 0.0
	for _, v := range logits {
		total += math.Exp(float64(v) - largest)
	}
	var logs []float64
	for _, v := range logits {
		logs = append(logs, float64(v)-largest-math.Log(total))
	}
	return logs
}

func TestTokenScoreMatchesItsDefinition(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		var s scorer
		for _, size := range []int{50257, 5, 32, 1500} {
			for _, noise := range []float32{0, 0.02, 3} {
				base, logits := simdtest.Bell(random, size), simdtest.Bell(random, size)
				simd.Affine(base, base, -25, 4) // far from 0, as GPT-2's are
				simd.Affine(logits, logits, 0, noise)
				simd.Add(logits, base)
				p, q := logSoftmax(base), logSoftmax(logits)
				want := tokenScore{
					loss: -q[3], baseLoss: -p[3],
					sameTop: slices.Index(p, slices.Max(p)) == slices.Index(q, slices.Max(q)),
				}
				for i := range p {
					want.divergence += math.Exp(p[i]) * (p[i] - q[i])
				}
				got := s.score(logits, base, 3)
				if math.Abs(got.loss-want.loss) > 1e-5 || math.Abs(got.baseLoss-want.baseLoss) > 1e-5 ||
					got.sameTop != want.sameTop ||
					!(math.Abs(got.divergence-want.divergence) <= min(float64(noise), 1e-6*(1+want.divergence))) {
					t.Errorf("%d logits, noise %g: got %+v, want %+v", size, noise, got, want)
				}
				if alone := s.score(logits, nil, 3); alone.loss != got.loss {
					t.Errorf("the loss is %g without a base and %g with one", alone.loss, got.loss)
				}
			}
		}
	})
}

func TestMeanAndQuantile(t *testing.T) {
	var m Mean
	m.add(2)
	if m.StandardError() != nil {
		t.Error("one chunk has a standard error")
	}
	m.add(4)
	m.add(9)
	if want := math.Sqrt(13.0 / 3); m.Value != 5 || math.Abs(*m.StandardError()-want) > 1e-12 {
		t.Errorf("got %g ± %g, want 5 ± %g", m.Value, *m.StandardError(), want)
	}

	h := histogram{}
	for i := range 10001 {
		h.add(float64(i) / 7)
	}
	if got, want := h.quantile(0.99, 10001), 9900.0/7; got > want || got < want*0.999 {
		t.Errorf("the 99th percentile is %g, want %g", got, want)
	}
}
