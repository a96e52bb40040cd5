package sample

import (
	"math"
	"slices"
)

// feedback is the state of the samplers that correct themselves by the tokens that they chose.
type feedback struct {
	// mu is Mirostat's limit on surprise, in bits.
	mu float64
	// average is adaptive-p's moving average of the chosen tokens' probabilities, and before has the
	// candidates as it found them.
	average float64
	before  []candidate
}

func newFeedback(s Settings) feedback {
	return feedback{mu: 2 * *s.MirostatTau, average: *s.AdaptiveTarget}
}

func (s *Sampler) learn(token int32) {
	f := &s.feedback
	if p := s.Probability(token); *s.settings.Mirostat > 0 && p > 0 {
		f.mu -= *s.settings.MirostatEta * (-math.Log2(p) - *s.settings.MirostatTau)
	}
	if at, found := find(f.before, token); found {
		f.average += (1 - *s.settings.AdaptiveDecay) * (f.before[at].weight - f.average)
	}
}

// keepUnsurprising is Mirostat (Basu and others, 2020).
func (s *Sampler) keepUnsurprising() {
	s.normalize()
	if *s.settings.Mirostat == 1 {
		s.keepTopK(s.zipfCount())
		return
	}
	floor, highest := math.Exp2(-s.feedback.mu), s.ranked(1)
	s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return c.weight < floor && c.id != highest.id })
}

// zipfCount fits Zipf's law to the likeliest tokens, and returns how many to keep for the surprise mu.
func (s *Sampler) zipfCount() int {
	const fitted = 100
	var products, squares float64
	best := s.likeliest(fitted)
	for i := 1; i < len(best); i++ {
		rank := math.Log(float64(i+1) / float64(i))
		products += rank * float64(best[i-1].logit-best[i].logit) / s.scale
		squares += rank * rank
	}
	exponent := products / squares
	excess, size := exponent-1, float64(len(s.changed))
	count := math.Pow(excess*math.Exp2(s.feedback.mu)/(1-math.Pow(size, -excess)), 1/exponent)
	if !(count >= 1) {
		return 1
	}
	return int(min(count, size))
}

// favourTarget is adaptive-p. The shape of its peak is llama.cpp's.
func (s *Sampler) favourTarget() {
	const width, sharpness = 0.3, 10
	f := &s.feedback
	f.before = append(f.before[:0], s.kept...)
	target := max(0, min(2**s.settings.AdaptiveTarget-f.average, 1))
	for i, c := range s.kept {
		distance := math.Abs(c.weight-target) / width
		s.kept[i].logit = float32(-sharpness * distance * distance / (1 + distance))
	}
	s.scale = 1
	s.normalize()
}
