package graph

import (
	"cmp"
	"math"
)

// RopeKind says which two values of a head are rotated together.
type RopeKind int

// The kinds of rotary position embedding.
const (
	RopeNone     RopeKind = iota
	RopeAdjacent          // 2i and 2i+1, as in Llama
	RopeHalves            // i and Width/2+i, as in GPT-NeoX
)

// RoPE rotates some values of each of Heads by the token's position.
type RoPE struct {
	Rope
	Heads int
	// Offset is where the rotated values begin in a head.
	Offset int
	// Group, if not 0, gives each so many tokens the position of their first.
	Group int
	// Inverse turns the other way. It needs the kind RopeAdjacent.
	Inverse bool
	// Factors divide the frequencies. LongFactors take their place in a sequence longer than ShortContext.
	Factors, LongFactors string
}

// Position returns that by which a token is turned.
func (r RoPE) Position(token int) int {
	if r.Group == 0 {
		return token
	}
	return token - token%r.Group
}

// Rope describes a rotary position embedding.
type Rope struct {
	Kind RopeKind
	// Width is the number of rotated values in a head.
	Width int
	Base  float32
	// Factor stretches positions; 0 means 1. With YaRN it stretches only the
	// slow frequencies.
	Factor float32
	YaRN   *YaRN
	// Gain multiplies the cosines and sines, on top of what YaRN does; 0 means 1.
	Gain float32
	// ShortContext is the longest sequence that takes LongRoPE's short factors, or 0.
	ShortContext int
	// Temperature is for queries alone.
	Temperature Temperature
	// Axes, if not "", makes it M-RoPE. It has a letter for each pair, which says what that is turned by.
	Axes string
	// Twice gives the second half of the pairs the frequencies of the first, which are those of half the width.
	Twice bool
}

// The letters of a Rope's Axes. As digits they index a token's place in package softtoken.
const (
	ByTime   = "0"
	ByRow    = "1"
	ByColumn = "2"
)

// Temperature sharpens attention far into a text, by a factor on the cosines and sines. The zero value is none.
type Temperature struct {
	Growth float32
	Period int
}

// At returns the factor at a position.
func (t Temperature) At(position int) float32 {
	if t.Growth == 0 {
		return 1
	}
	return 1 + float32(t.Growth*float32(math.Log1p(float64(position/t.Period))))
}

// YaRN holds the settings of Peng et al.'s context extension. A pair that turns
// more than BetaFast times in OriginalContext is left alone, one that turns
// fewer than BetaSlow times is fully stretched, and those between are blended.
type YaRN struct {
	OriginalContext    int
	BetaFast, BetaSlow float32
	// Truncate rounds the blended range outwards to whole pairs.
	Truncate bool
	// ScoreGrowth, if not 0, moves the magnitude from the rotated values to all of a
	// query and a key. It is then 1 + ScoreGrowth × ln(Factor).
	ScoreGrowth float32
}

// Frequencies returns the angle, in radians a position, of each of the Width/2
// pairs, and the magnitude by which cosines and sines are multiplied. factors
// is the tensor rope_freqs.weight, or nil.
//
// Each step is rounded to float32 as in transformers, because at position
// 100,000 the last bit of a frequency moves the angle by a hundredth of a radian.
func (r Rope) Frequencies(factors []float32) (inverse []float32, magnitude float32) {
	factor, gain := cmp.Or(r.Factor, 1), cmp.Or(r.Gain, 1)
	inverse = make([]float32, r.Width/2)
	for i := range inverse {
		period := r.Period(i)
		if r.YaRN == nil {
			inverse[i] = 1 / period / factor
		} else {
			kept := 1 - r.stretched(i)
			inverse[i] = float32(1/(factor*period)*(1-kept)) + float32(1/period*kept)
		}
		if factors != nil {
			inverse[i] /= factors[i]
		}
	}
	if r.YaRN == nil || r.YaRN.ScoreGrowth != 0 {
		return inverse, gain
	}
	return inverse, float32(YaRNMagnitude(float64(factor), 1) * float64(gain))
}

// Period returns the number of positions in which a pair turns by one radian.
func (r Rope) Period(pair int) float32 {
	if r.Twice {
		r.Width /= 2
		pair %= r.Width / 2
	}
	return float32(math.Pow(float64(r.Base), float64(float32(2*pair)/float32(r.Width))))
}

// stretched returns the share, from 0 to 1, of YaRN's stretching that a pair gets.
func (r Rope) stretched(pair int) float32 {
	pairTurning := func(turns float32) float64 {
		period := float64(r.YaRN.OriginalContext) / (2 * math.Pi * float64(turns))
		return float64(r.Width) / 2 * math.Log(period) / math.Log(float64(r.Base))
	}
	first, last := pairTurning(r.YaRN.BetaFast), pairTurning(r.YaRN.BetaSlow)
	if r.YaRN.Truncate {
		first, last = math.Floor(first), math.Ceil(last)
	}
	first, last = max(first, 0), min(last, float64(r.Width-1))
	span := cmp.Or(float32(last-first), 0.001)
	return min(max((float32(pair)-float32(first))/span, 0), 1)
}

// YaRNMagnitude returns what YaRN multiplies queries and keys by.
func YaRNMagnitude(factor, weight float64) float64 {
	return 1 + float64(0.1*weight*math.Log(max(factor, 1)))
}
