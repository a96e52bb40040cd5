package kld

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// tokenScore compares two predictions of one token. Logarithms are natural.
type tokenScore struct {
	loss, baseLoss float64 // minus the log probability of the true token
	divergence     float64 // KL(base ‖ model)
	sameTop        bool
	top, baseTop   int
}

// distribution is a softmax that is not yet divided by its sum.
type distribution struct {
	values   []float32 // first logit - largest, then its exponential; padded to whole runs
	top      int
	loss     float64
	logTotal float64
}

// scorer is one thread's buffers.
type scorer struct {
	model, base distribution
	difference  []float32
}

// segment is how many terms are added in float32 before they join a float64 sum.
const segment = 32 * simd.RunWidth

func runs(x []float32) simd.Runs {
	return simd.Runs{Data: x, Count: len(x) / simd.RunWidth, Stride: simd.RunWidth}
}

func (d *distribution) centre(logits []float32) {
	const never = -1e30 // finite, so that the difference of two is 0
	d.values = matmul.Grow(d.values, (len(logits)+simd.RunWidth-1)&^(simd.RunWidth-1))
	for i := copy(d.values, logits); i < len(d.values); i++ {
		d.values[i] = never
	}
	largest := runs(d.values).Maximum()
	d.top = slices.Index(logits, largest)
	simd.Affine(d.values[:len(logits)], d.values, -largest, 1)
}

func (d *distribution) exponentiate(target int32) {
	logit := float64(d.values[target])
	var total float64
	for part := range slices.Chunk(d.values, segment) {
		total += float64(runs(part).Exponentiate(0, 1))
	}
	d.logTotal = math.Log(total)
	d.loss = d.logTotal - logit
}

// score scores one token; base may be nil. Equal logits give a divergence of exactly 0.
func (s *scorer) score(logits, base []float32, target int32) tokenScore {
	s.model.centre(logits)
	if base == nil {
		s.model.exponentiate(target)
		return tokenScore{loss: s.model.loss}
	}
	s.base.centre(base)
	s.difference = matmul.Grow(s.difference, len(s.base.values))
	simd.Affine(s.difference, s.model.values, 0, -1)
	simd.Add(s.difference, s.base.values)
	s.model.exponentiate(target)
	s.base.exponentiate(target)
	var weighted float64
	for first := 0; first < len(s.difference); first += segment {
		end := min(len(s.difference), first+segment)
		weighted += float64(simd.Dot(s.base.values[first:end], s.difference[first:end]))
	}
	return tokenScore{
		loss: s.model.loss, baseLoss: s.base.loss,
		sameTop: s.model.top == s.base.top, top: s.model.top, baseTop: s.base.top,
		divergence: max(0, weighted/math.Exp(s.base.logTotal)+(s.model.logTotal-s.base.logTotal)),
	}
}
