package arch

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
)

const (
	defaultRopeBase = 10000
	defaultBetaFast = 32
	defaultBetaSlow = 1
)

// ropeSettings returns the scaling under its old name or its new one.
func ropeSettings(c *config) *config {
	if p := c.object("rope_scaling"); len(p.values) > 0 {
		return p
	}
	return c.object("rope_parameters")
}

// withRope returns the config, or if that has no rope settings a copy with a family's own.
func (c *config) withRope(defaults map[string]any) *config {
	if len(ropeSettings(c).values) > 0 {
		return c
	}
	c = c.without("rope_scaling")
	c.values["rope_parameters"] = defaults
	return c
}

// yarnBetaKeys is for an architecture whose files state even the usual betas.
func yarnBetaKeys(s *Spec, k keys) {
	if y := s.Rope.YaRN; y != nil {
		k.amount(keyBetaFast, &y.BetaFast, defaultBetaFast)
		k.amount(keyBetaSlow, &y.BetaSlow, defaultBetaSlow)
	}
}

// readRope reads the settings p of a config. It needs the context and the head width to
// have been read, and takes the base so far as the default.
func readRope(c, p *config, v *Conversion) {
	for _, layerKind := range []string{"full_attention", "sliding_attention"} {
		if p.has(layerKind) {
			c.fail(fmt.Errorf("%s%s: rope settings by kind of layer are %w for this architecture",
				p.path, layerKind, ErrUnsupported))
		}
	}
	part := p.positive("partial_rotary_factor", c.positive("partial_rotary_factor", cmp.Or(v.ropeShare, 1)))
	if part > 1 || part < 1 && !v.architecture.partialRope {
		c.fail(fmt.Errorf("partial_rotary_factor %g is %w: this architecture rotates whole heads",
			part, ErrUnsupported))
	}
	r := &v.Spec.Rope
	r.Width = int(min(part, 1) * float64(v.Spec.HeadWidth))
	r.Base = float32(p.positive("rope_theta", c.positive("rope_theta", float64(cmp.Or(r.Base, defaultRopeBase)))))
	const originalKey = "original_max_position_embeddings"
	original := c.size(originalKey, p.size(originalKey, v.Spec.Context))

	kind := strings.ToLower(p.text("rope_type", p.text("type", "default")))
	if p.has("long_factor") && (kind == "su" || kind == "yarn") { // Phi-3's older names
		kind = "longrope"
	}
	needs := map[string]string{"llama3": ropeFactors, "longrope": longRopeFactors}[kind]
	if needs != "" && !slices.Contains(v.Spec.factors, needs) {
		c.fail(fmt.Errorf("rope type %s is %w for %s, where llama.cpp would not load it",
			kind, ErrUnsupported, v.Spec.Architecture))
	}
	switch kind {
	case "default":
	case "linear":
		r.Factor = float32(required(p, "factor"))
	case "yarn":
		readYaRN(p, v, original)
	case "llama3":
		v.factors = map[string][]float32{ropeFactors: llama3Factors(p, *r, original)}
	case "longrope":
		readLongRope(p, v, original)
	default:
		c.fail(fmt.Errorf("rope type %.60q is %w: zq knows default, linear, llama3, longrope and yarn",
			kind, ErrUnsupported))
	}
}

func required(p *config, key string) float64 {
	if !p.has(key) {
		p.fail(fmt.Errorf("%s%s is missing, and this rope type needs it", p.path, key))
	}
	return p.positive(key, 1)
}

func readLongRope(p *config, v *Conversion, original int) {
	r := &v.Spec.Rope
	v.factors = map[string][]float32{
		shortRopeFactors: p.positives("short_factor", r.Width/2),
		longRopeFactors:  p.positives("long_factor", r.Width/2),
	}
	stretch := max(p.positive("factor", float64(v.Spec.Context)/float64(original)), 1)
	gain := math.Sqrt(1 + math.Log(stretch)/math.Log(float64(max(original, 2))))
	r.ShortContext = original
	r.Gain = float32(p.positive("attention_factor", gain))
}

func readYaRN(p *config, v *Conversion, original int) {
	factor := p.positive("factor", float64(v.Spec.Context)/float64(original))
	magnitude := graph.YaRNMagnitude(factor, 1)
	if above, below := p.number("mscale", 0), p.number("mscale_all_dim", 0); above != 0 && below != 0 {
		magnitude = graph.YaRNMagnitude(factor, above) / graph.YaRNMagnitude(factor, below)
	}
	y := &graph.YaRN{
		OriginalContext: original,
		BetaFast:        float32(p.positive("beta_fast", defaultBetaFast)),
		BetaSlow:        float32(p.positive("beta_slow", defaultBetaSlow)),
		Truncate:        p.flag("truncate", true),
	}
	r := &v.Spec.Rope
	r.Factor, r.YaRN = float32(factor), y
	// llama.cpp always applies the usual magnitude, so another one is stored as a ratio to it.
	r.Gain = float32(p.positive("attention_factor", magnitude) / graph.YaRNMagnitude(factor, 1))
	if !v.architecture.readsBetas && (y.BetaFast != defaultBetaFast || y.BetaSlow != defaultBetaSlow) {
		v.warnf("llama.cpp does not read YaRN's betas from the file: "+
			"run it with --yarn-beta-fast %g --yarn-beta-slow %g", y.BetaFast, y.BetaSlow)
	}
	if !y.Truncate {
		v.warnf("llama.cpp ignores YaRN's truncate = false, so its results will differ slightly from the original's")
	}
}

// llama3Factors returns the number that divides each frequency: 1 for pairs that
// turn often in the original context, factor for slow ones, and a blend between.
func llama3Factors(p *config, r graph.Rope, original int) []float32 {
	factor := float32(required(p, "factor"))
	few, many := p.positive("low_freq_factor", 1), p.positive("high_freq_factor", 4)
	if many < few {
		p.fail(fmt.Errorf("%shigh_freq_factor %g is below low_freq_factor %g", p.path, many, few))
	}
	// An oversized head is refused later, and must not be allocated for here.
	factors := make([]float32, min(r.Width, maxHeadWidth)/2)
	for i := range factors {
		frequency := 1 / r.Period(i)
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
