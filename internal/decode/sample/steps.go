package sample

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

// step is one of llama.cpp's samplers.
type step int

const (
	penaltyStep step = iota
	dryStep
	sigmaStep
	topKStep
	typicalStep
	topPStep
	minPStep
	xtcStep
	temperatureStep
	adaptiveStep
	infillStep
	// Settings choose the rest in other ways than by name.
	dynamicStep
	greedyStep
	mirostatStep
)

const stepNames = "penalties, dry, top_n_sigma, top_k, typ_p, top_p, min_p, xtc, temperature, adaptive_p and infill"

var (
	separators  = strings.NewReplacer("_", "", "-", "")
	stepsByName = map[string]step{
		"penalties": penaltyStep, "dry": dryStep, "topnsigma": sigmaStep, "topk": topKStep,
		"typp": typicalStep, "typ": typicalStep, "typicalp": typicalStep, "topp": topPStep, "nucleus": topPStep,
		"minp": minPStep, "xtc": xtcStep, "temperature": temperatureStep, "temp": temperatureStep,
		"adaptivep": adaptiveStep, "infill": infillStep,
	}
)

func stepNamed(name string) (step, bool) {
	found, ok := stepsByName[separators.Replace(strings.ToLower(name))]
	return found, ok
}

// stepsOf returns the steps that have an effect under some complete settings, and whether adaptive-p follows them.
func stepsOf(s Settings) (steps []step, adaptive bool) {
	if *s.Mirostat > 0 {
		return []step{temperatureStep, mirostatStep}, false
	}
	active := map[step]bool{
		penaltyStep: true, temperatureStep: true, infillStep: true,
		dryStep:     *s.DryMultiplier > 0 && *s.DryLastN != 0,
		sigmaStep:   *s.TopNSigma > 0,
		topKStep:    *s.TopK > 0,
		typicalStep: *s.TypicalP < 1,
		topPStep:    *s.TopP < 1,
		minPStep:    *s.MinP > 0,
		xtcStep:     *s.XTCProbability > 0 && *s.XTCThreshold <= 0.5,
	}
	keepsLikeliest := []step{sigmaStep, topKStep, topPStep, minPStep}
	for _, name := range s.Samplers {
		next, _ := stepNamed(name) // Check has seen it
		switch {
		case next == adaptiveStep:
			adaptive = *s.AdaptiveTarget >= 0
		case next == temperatureStep && *s.DynatempRange > 0:
			steps = append(steps, dynamicStep)
		case next == temperatureStep && *s.Temperature == 0:
			for len(steps) > 0 && slices.Contains(keepsLikeliest, steps[len(steps)-1]) {
				steps = steps[:len(steps)-1]
			}
			steps = append(steps, greedyStep)
		case active[next]:
			steps = append(steps, next)
		}
	}
	return steps, adaptive
}

// apply always leaves a candidate.
func (s *Sampler) apply(next step, history []int32) {
	switch next {
	case penaltyStep:
		s.penalizeRecent(history)
	case dryStep:
		s.penalizeRepeats(history)
	case sigmaStep:
		s.keepWithinSigmas()
	case topKStep:
		s.keepTopK(*s.settings.TopK)
	case typicalStep:
		s.keepTypical()
	case topPStep:
		s.keepTopP()
	case minPStep:
		s.keepMinP()
	case xtcStep:
		s.excludeTopChoices()
	case infillStep:
		s.keepConfident()
	case temperatureStep:
		s.heat(*s.settings.Temperature)
	case dynamicStep:
		s.heatByEntropy()
	case greedyStep:
		s.keepTopK(1)
	case mirostatStep:
		s.keepUnsurprising()
	}
}

func (s *Sampler) heat(temperature float64) {
	scale := min(s.scale*temperature, math.MaxFloat64)
	if scale == 0 {
		s.keepTopK(1)
		return
	}
	s.scale = scale
}

// heatByEntropy is the dynamic temperature, which is highest when all candidates are as likely.
func (s *Sampler) heatByEntropy() {
	s.normalize()
	if len(s.kept) == 1 {
		return
	}
	middle, reach := *s.settings.Temperature, *s.settings.DynatempRange
	low, high := max(0, middle-reach), middle+reach
	evenness := min(1, s.entropy()/math.Log(float64(len(s.kept))))
	s.heat(low + (high-low)*math.Pow(evenness, *s.settings.DynatempExponent))
}

// entropy is in nats, of normalized candidates.
func (s *Sampler) entropy() (sum float64) {
	for _, c := range s.kept {
		if c.weight > 0 {
			sum -= c.weight * math.Log(c.weight)
		}
	}
	return sum
}

func (s *Sampler) keepWithinSigmas() {
	s.list()
	var sum, squares float64
	for _, c := range s.kept {
		sum += float64(c.logit)
	}
	mean := sum / float64(len(s.kept))
	for _, c := range s.kept {
		deviation := float64(c.logit) - mean
		squares += deviation * deviation
	}
	floor := float64(s.highest()) - *s.settings.TopNSigma*math.Sqrt(squares/float64(len(s.kept)))
	s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return float64(c.logit) < floor })
}

func (s *Sampler) keepTopP() {
	s.normalize()
	s.scratch = append(s.scratch[:0], s.kept...)
	last := lastNeeded(s.scratch, max(*s.settings.TopP, math.SmallestNonzeroFloat64))
	s.keepOrMinKeep(func(c candidate) bool { return !last.beats(c) })
}

func (s *Sampler) keepMinP() {
	if s.dense != nil && *s.settings.MinKeep <= 1 {
		// Most of the vocabulary needs no exponential. The slack leaves each close call to the portable one.
		const slack = 0.01
		s.listNear(s.scale * (slack - math.Log(*s.settings.MinP)))
	}
	s.weigh()
	s.keepOrMinKeep(func(c candidate) bool { return c.weight >= *s.settings.MinP })
}

// keepOrMinKeep keeps the candidates that pass a test, and the MinKeep likeliest in any case.
func (s *Sampler) keepOrMinKeep(passes func(candidate) bool) {
	if *s.settings.MinKeep <= 1 {
		s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return !passes(c) })
		return
	}
	last := s.ranked(*s.settings.MinKeep)
	s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return last.beats(c) && !passes(c) })
}

// keepTypical is locally typical sampling (Meister and others, 2022).
func (s *Sampler) keepTypical() {
	s.normalize()
	entropy := s.entropy()
	// With the negative distance in the place of the logit, the usual selection finds the most typical.
	typical := func(c candidate) candidate {
		c.logit = -float32(math.Abs(-math.Log(c.weight) - entropy))
		return c
	}
	s.scratch = s.scratch[:0]
	for _, c := range s.kept {
		s.scratch = append(s.scratch, typical(c))
	}
	last := lastNeeded(s.scratch, math.Nextafter(*s.settings.TypicalP, 1))
	if least := *s.settings.MinKeep; least > 1 {
		s.scratch = s.scratch[:0]
		for _, c := range s.kept {
			s.scratch = append(s.scratch, typical(c))
		}
		if other := lastOf(s.scratch, least); last.beats(other) {
			last = other
		}
	}
	s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return last.beats(typical(c)) })
}

// excludeTopChoices is XTC.
func (s *Sampler) excludeTopChoices() {
	if s.random.uniform() >= *s.settings.XTCProbability {
		return
	}
	s.normalize()
	var least candidate
	count := 0
	for _, c := range s.kept {
		if c.weight < *s.settings.XTCThreshold {
			continue
		}
		if count == 0 || least.beats(c) {
			least = c
		}
		count++
	}
	if count > 1 && len(s.kept)-(count-1) >= *s.settings.MinKeep {
		s.kept = slices.DeleteFunc(s.kept, func(c candidate) bool { return c.beats(least) })
	}
}

// likeliest returns the best count candidates in order. They are valid until the next step.
func (s *Sampler) likeliest(count int) []candidate {
	if count == 0 {
		return nil
	}
	last := s.ranked(count)
	s.scratch = s.scratch[:0]
	for _, c := range s.kept {
		if !last.beats(c) {
			s.scratch = append(s.scratch, c)
		}
	}
	slices.SortFunc(s.scratch, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.logit, a.logit), cmp.Compare(a.id, b.id))
	})
	return s.scratch
}
