package sample

import (
	"math"
	"slices"
)

// Adjustments are OpenAI's changes to logits, which come before a Sampler's steps.
type Adjustments struct {
	Bias map[int32]float32
	// A token that has been counted loses Presence, and Frequency for each time.
	Presence, Frequency float32

	counts map[int32]int
}

// Count notes a token of the answer.
func (a *Adjustments) Count(token int32) {
	if a.counts == nil {
		a.counts = map[int32]int{}
	}
	if a.Presence != 0 || a.Frequency != 0 {
		a.counts[token]++
	}
}

// Apply changes logits. A bias of -100 or less bans its token.
func (a *Adjustments) Apply(logits []float32) {
	for token, bias := range a.Bias {
		if logits[token] += bias; bias <= -100 {
			logits[token] = float32(math.Inf(-1))
		}
	}
	for token, count := range a.counts {
		logits[token] -= a.Presence + float32(float32(count)*a.Frequency)
	}
}

// Likeliest returns the best count tokens in order, and what to take off a logit to get
// its log probability.
func Likeliest(logits []float32, count int) (tokens []int32, logTotal float64) {
	highest, total := float64(slices.Max(logits)), 0.0
	for id, logit := range logits {
		total += exp(float64(logit) - highest)
		place := len(tokens)
		for place > 0 && logit > logits[tokens[place-1]] {
			place--
		}
		if place < count {
			tokens = slices.Insert(tokens, place, int32(id))[:min(count, len(tokens)+1)]
		}
	}
	return tokens, highest + math.Log(total)
}
