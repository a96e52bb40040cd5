package model

import (
	"cmp"
	"fmt"
	"math"
	"strings"
)

// RopeKind says which two values of a head are rotated together.
type RopeKind int

// The kinds of rotary position embedding.
const (
	RopeNone     RopeKind = iota
	RopeAdjacent          // 2i and 2i+1, as in Llama
	RopeHalves            // i and Width/2+i, as in GPT-NeoX
)

// Rope describes the rotary position embedding.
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
}

// YaRN holds the settings of Peng et al.'s context extension. A pair that turns
// more than BetaFast times in OriginalContext is left alone, one that turns
// fewer than BetaSlow times is fully stretched, and those between are blended.
type YaRN struct {
	OriginalContext    int
	BetaFast, BetaSlow float32
	// Truncate rounds the blended range outwards to whole pairs.
	Truncate bool
}

const (
	defaultRopeBase = 10000
	defaultBetaFast = 32
	defaultBetaSlow = 1
)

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
		period := r.period(i)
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
	if r.YaRN == nil {
		return inverse, gain
	}
	return inverse, float32(yarnMagnitude(float64(factor), 1) * float64(gain))
}

// period returns the number of positions in which a pair turns by one radian.
func (r Rope) period(pair int) float32 {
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

func yarnMagnitude(factor, weight float64) float64 {
	return 1 + float64(0.1*weight*math.Log(max(factor, 1)))
}

// readRope reads the scaling under its old name or its new one. It needs the
// context and the head width to have been read.
func readRope(c *config, v *Conversion) {
	p := c.object("rope_scaling")
	if len(p.values) == 0 {
		p = c.object("rope_parameters")
	}
	for _, layerKind := range []string{"full_attention", "sliding_attention"} {
		if p.has(layerKind) {
			c.fail(fmt.Errorf("%s%s: rope settings by kind of layer are %w for this architecture", p.path, layerKind, ErrUnsupported))
		}
	}
	if part := p.number("partial_rotary_factor", c.number("partial_rotary_factor", 1)); part != 1 {
		c.fail(fmt.Errorf("partial_rotary_factor %g is %w: this architecture rotates whole heads", part, ErrUnsupported))
	}
	r := &v.Spec.Rope
	r.Width = v.Spec.HeadWidth
	r.Base = float32(p.positive("rope_theta", c.positive("rope_theta", defaultRopeBase)))
	const originalKey = "original_max_position_embeddings"
	original := c.size(originalKey, p.size(originalKey, v.Spec.Context))

	kind := p.text("rope_type", p.text("type", "default"))
	switch strings.ToLower(kind) {
	case "default":
	case "linear":
		r.Factor = float32(required(p, "factor"))
	case "yarn":
		readYaRN(p, v, original)
	case "llama3":
		if !v.architecture.ropeFactors {
			c.fail(fmt.Errorf("rope type llama3 is %w for %s, where llama.cpp would not load it", ErrUnsupported, v.Spec.Architecture))
		}
		v.ropeFactors = llama3Factors(p, *r, original)
	default:
		c.fail(fmt.Errorf("rope type %.60q is %w: zq knows default, linear, llama3 and yarn", kind, ErrUnsupported))
	}
}

func required(p *config, key string) float64 {
	if !p.has(key) {
		p.fail(fmt.Errorf("%s%s is missing, and this rope type needs it", p.path, key))
	}
	return p.positive(key, 1)
}

func readYaRN(p *config, v *Conversion, original int) {
	factor := p.positive("factor", float64(v.Spec.Context)/float64(original))
	magnitude := yarnMagnitude(factor, 1)
	if above, below := p.number("mscale", 0), p.number("mscale_all_dim", 0); above != 0 && below != 0 {
		magnitude = yarnMagnitude(factor, above) / yarnMagnitude(factor, below)
	}
	y := &YaRN{
		OriginalContext: original,
		BetaFast:        float32(p.positive("beta_fast", defaultBetaFast)),
		BetaSlow:        float32(p.positive("beta_slow", defaultBetaSlow)),
		Truncate:        p.flag("truncate", true),
	}
	r := &v.Spec.Rope
	r.Factor, r.YaRN = float32(factor), y
	// llama.cpp always applies the usual magnitude, so another one is stored as a ratio to it.
	r.Gain = float32(p.positive("attention_factor", magnitude) / yarnMagnitude(factor, 1))
	if y.BetaFast != defaultBetaFast || y.BetaSlow != defaultBetaSlow {
		v.warnf("llama.cpp does not read YaRN's betas from the file: run it with --yarn-beta-fast %g --yarn-beta-slow %g", y.BetaFast, y.BetaSlow)
	}
	if !y.Truncate {
		v.warnf("llama.cpp ignores YaRN's truncate = false, so its results will differ slightly from the original's")
	}
}

// llama3Factors returns the number that divides each frequency: 1 for pairs that
// turn often in the original context, factor for slow ones, and a blend between.
func llama3Factors(p *config, r Rope, original int) []float32 {
	factor := float32(required(p, "factor"))
	few, many := p.positive("low_freq_factor", 1), p.positive("high_freq_factor", 4)
	if many < few {
		p.fail(fmt.Errorf("%shigh_freq_factor %g is below low_freq_factor %g", p.path, many, few))
	}
	// An oversized head is refused later, and must not be allocated for here.
	factors := make([]float32, min(r.Width, maxHeadWidth)/2)
	for i := range factors {
		frequency := 1 / r.period(i)
		wavelength := 1 / frequency * (2 * math.Pi)
		switch turns := float32(1 / wavelength * float32(original)); {
		case turns >= float32(many):
			factors[i] = 1
		case turns <= float32(few):
			factors[i] = factor
		default:
			kept := (turns - float32(few)) / float32(many-few)
			factors[i] = 1 / ((1-kept)/factor + kept)
		}
	}
	return factors
}
