package sample

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// Settings chooses how to sample, under llama-server's names. A nil field is not given, so that settings from
// several sources can be laid over each other.
type Settings struct {
	// Temperature divides the logits; 0 takes the likeliest token. With a DynatempRange it moves by up to that
	// much, with the candidates' entropy raised to DynatempExponent.
	Temperature      *float64 `json:"temperature,omitempty"`
	DynatempRange    *float64 `json:"dynatemp_range,omitempty"`
	DynatempExponent *float64 `json:"dynatemp_exponent,omitempty"`
	// TopK keeps this many of the likeliest tokens. 0 and -1 keep all.
	TopK *int `json:"top_k,omitempty"`
	// TopP keeps the fewest likeliest tokens that hold this share of the probability.
	TopP *float64 `json:"top_p,omitempty"`
	// MinP keeps the tokens that are at least this fraction as likely as the likeliest.
	MinP *float64 `json:"min_p,omitempty"`
	// TypicalP is TopP for the tokens whose surprise is nearest to the entropy.
	TypicalP *float64 `json:"typical_p,omitempty"`
	// TopNSigma, if above 0, keeps the logits within so many standard deviations of the highest.
	TopNSigma *float64 `json:"top_n_sigma,omitempty"`
	// With the chance XTCProbability, only the least likely of the tokens that reach XTCThreshold is kept.
	XTCProbability *float64 `json:"xtc_probability,omitempty"`
	XTCThreshold   *float64 `json:"xtc_threshold,omitempty"`
	// MinKeep is the fewest tokens that TopP, MinP, TypicalP and XTC may leave.
	MinKeep *int `json:"min_keep,omitempty"`

	// RepeatPenalty divides a positive logit, and multiplies a negative one, of each token among the last
	// RepeatLastN of the sequence. -1 is the whole sequence.
	RepeatPenalty *float64 `json:"repeat_penalty,omitempty"`
	RepeatLastN   *int     `json:"repeat_last_n,omitempty"`
	// A token of the answer loses Presence, and Frequency for each time that it came, as OpenAI has it.
	// With CountRecent it is the last RepeatLastN tokens that count, as llama.cpp has it.
	Presence    *float64 `json:"presence_penalty,omitempty"`
	Frequency   *float64 `json:"frequency_penalty,omitempty"`
	CountRecent *bool    `json:"-"`

	// DRY takes DryMultiplier × DryBase^(n - DryAllowedLength) off a token that would extend a repeat of n
	// tokens within the last DryLastN. No repeat reaches back past one of the DryBreakers.
	DryMultiplier    *float64 `json:"dry_multiplier,omitempty"`
	DryBase          *float64 `json:"dry_base,omitempty"`
	DryAllowedLength *int     `json:"dry_allowed_length,omitempty"`
	DryLastN         *int     `json:"dry_penalty_last_n,omitempty"`
	DryBreakers      []string `json:"dry_sequence_breakers,omitempty"`

	// Mirostat, in version 1 or 2, steers the surprise toward MirostatTau bits, at the rate MirostatEta.
	// It replaces every step but the temperature.
	Mirostat    *int     `json:"mirostat,omitempty"`
	MirostatTau *float64 `json:"mirostat_tau,omitempty"`
	MirostatEta *float64 `json:"mirostat_eta,omitempty"`
	// The step adaptive_p favours tokens whose probability is near AdaptiveTarget, unless that is negative.
	// It corrects itself by an average of past choices, which forgets by AdaptiveDecay.
	AdaptiveTarget *float64 `json:"adaptive_target,omitempty"`
	AdaptiveDecay  *float64 `json:"adaptive_decay,omitempty"`

	// Samplers names the steps, in order.
	Samplers []string `json:"samplers,omitempty"`
	// Seed makes the draws repeatable; nil means a random one.
	Seed *int64 `json:"seed,omitempty"`
	// Bias is added to tokens' logits before any step, and TextBias to those of every token of a text.
	// A bias of -100 or less bans its token.
	Bias     map[int32]float32  `json:"-"`
	TextBias map[string]float32 `json:"-"`
}

// Neutral returns the settings that draw from the model's own distribution. All but the seed and the biases
// are given.
func Neutral() Settings {
	return Settings{
		Temperature: new(1.0), DynatempRange: new(0.0), DynatempExponent: new(1.0),
		TopK: new(0), TopP: new(1.0), MinP: new(0.0), TypicalP: new(1.0), TopNSigma: new(-1.0),
		XTCProbability: new(0.0), XTCThreshold: new(0.1), MinKeep: new(0),
		RepeatPenalty: new(1.0), RepeatLastN: new(64), Presence: new(0.0), Frequency: new(0.0), CountRecent: new(false),
		DryMultiplier: new(0.0), DryBase: new(1.75), DryAllowedLength: new(2), DryLastN: new(64),
		DryBreakers: []string{"\n", ":", `"`, "*"},
		Mirostat:    new(0), MirostatTau: new(5.0), MirostatEta: new(0.1),
		AdaptiveTarget: new(-1.0), AdaptiveDecay: new(0.9),
		Samplers: []string{"penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"},
	}
}

// LlamaDefaults returns those of llama.cpp, which are also those of "zq run".
func LlamaDefaults() Settings {
	return Settings{Temperature: new(0.8), TopK: new(40), TopP: new(0.95), MinP: new(0.05), CountRecent: new(true)}
}

// OllamaDefaults returns those that Ollama documents.
func OllamaDefaults() Settings {
	return Settings{
		Temperature: new(0.8), TopK: new(40), TopP: new(0.9), RepeatPenalty: new(1.1), CountRecent: new(true),
	}
}

// Over returns s, with each field that it lacks taken from the first of the others that has it.
func (s Settings) Over(others ...Settings) Settings {
	own := reflect.ValueOf(&s).Elem()
	for _, other := range others {
		for i := range own.NumField() {
			if own.Field(i).IsNil() {
				own.Field(i).Set(reflect.ValueOf(other).Field(i))
			}
		}
	}
	return s
}

// SettingError says why a setting cannot be used.
type SettingError struct {
	// Name is the setting's name in JSON, and Problem the rest of the sentence.
	Name, Problem string
}

func (e *SettingError) Error() string { return e.Name + " " + e.Problem }

// ForFlag returns the error as it reads on a command line.
func (e *SettingError) ForFlag() string {
	return "--" + strings.ReplaceAll(e.Name, "_", "-") + " " + e.Problem
}

// The limits keep the work for one token small.
const (
	maxSteps                     = 32
	maxBreakers, maxBreakerBytes = 64, 40
	// largest bounds the numbers that have no natural limit, so that none can overflow a logit.
	largest = 1e9
)

// Check returns a *SettingError for the first setting that is out of range.
func (s Settings) Check() error {
	for _, err := range []error{
		within("temperature", s.Temperature, 0, math.MaxFloat64,
			"a finite number above 0, or 0 for the likeliest token"),
		within("dynatemp_range", s.DynatempRange, 0, largest, "a number above 0 (0 turns it off)"),
		within("dynatemp_exponent", s.DynatempExponent, 0, largest, "a number that is not negative"),
		within("top_k", s.TopK, -1, math.MaxInt, "a number of tokens (0 turns it off)"),
		within("top_p", s.TopP, 0, 1, "a number from 0 to 1 (1 turns it off)"),
		within("min_p", s.MinP, 0, 1, "a number from 0 to 1 (0 turns it off)"),
		within("typical_p", s.TypicalP, 0, 1, "a number from 0 to 1 (1 turns it off)"),
		within("top_n_sigma", s.TopNSigma, -largest, largest, "a number of standard deviations (0 turns it off)"),
		within("xtc_probability", s.XTCProbability, 0, 1, "a number from 0 to 1 (0 turns it off)"),
		within("xtc_threshold", s.XTCThreshold, 0, 1, "a number from 0 to 1"),
		within("min_keep", s.MinKeep, 0, math.MaxInt, "a number of tokens"),
		within("repeat_penalty", s.RepeatPenalty, 0, largest, "a finite number above 0 (1 turns it off)"),
		within("repeat_last_n", s.RepeatLastN, -1, math.MaxInt, "a number of tokens, or -1 for all"),
		within("presence_penalty", s.Presence, -largest, largest, "a finite number (0 turns it off)"),
		within("frequency_penalty", s.Frequency, -largest, largest, "a finite number (0 turns it off)"),
		within("dry_multiplier", s.DryMultiplier, 0, largest, "a number above 0 (0 turns it off)"),
		within("dry_base", s.DryBase, 1, largest, "a number of 1 or more"),
		within("dry_allowed_length", s.DryAllowedLength, 0, math.MaxInt, "a number of tokens"),
		within("dry_penalty_last_n", s.DryLastN, -1, math.MaxInt, "a number of tokens, or -1 for all"),
		within("mirostat", s.Mirostat, 0, 2, "its version, 1 or 2 (0 turns it off)"),
		within("mirostat_tau", s.MirostatTau, 0, largest, "a number of bits"),
		within("mirostat_eta", s.MirostatEta, 0, largest, "a number that is not negative"),
		within("adaptive_target", s.AdaptiveTarget, -largest, 1, "a probability (-1 turns it off)"),
		within("adaptive_decay", s.AdaptiveDecay, 0, 0.99, "a number from 0 to 0.99"),
	} {
		if err != nil {
			return err
		}
	}
	return s.checkLists()
}

func within[T int | float64](name string, value *T, low, high T, wanted string) error {
	if value == nil || *value >= low && *value <= high {
		return nil
	}
	return &SettingError{name, fmt.Sprintf("is %v: give %s", *value, wanted)}
}

func (s Settings) checkLists() error {
	tooLong := func(breaker string) bool { return len(breaker) > maxBreakerBytes }
	if len(s.DryBreakers) > maxBreakers || slices.ContainsFunc(s.DryBreakers, tooLong) {
		problem := fmt.Sprintf("may have %d texts of %d bytes", maxBreakers, maxBreakerBytes)
		return &SettingError{"dry_sequence_breakers", problem}
	}
	if len(s.Samplers) > maxSteps {
		return &SettingError{"samplers", fmt.Sprintf("has %d steps: give at most %d", len(s.Samplers), maxSteps)}
	}
	for _, name := range s.Samplers {
		if _, known := stepNamed(name); !known {
			return &SettingError{"samplers", fmt.Sprintf("has the step %.40q: give some of %s", name, stepNames)}
		}
	}
	return nil
}

// Recommended returns the settings of a model's authors, from its general.sampling keys, and an error for
// each key that cannot be used.
func Recommended(meta *gguf.Metadata) (s Settings, unusable []error) {
	const prefix = "general.sampling."
	number := func(key string) *float64 {
		value, ok := meta.Float(prefix + key)
		if !ok {
			return nil
		}
		return &value
	}
	count := func(key string) *int {
		value, ok := meta.Int(prefix + key)
		if !ok {
			return nil
		}
		return &value
	}
	sequence, _ := meta.String(prefix + "sequence")
	var order []string
	if sequence != "" {
		order = strings.Split(sequence, ";")
	}
	for _, one := range []Settings{
		{Temperature: number("temp")}, {TopK: count("top_k")}, {TopP: number("top_p")}, {MinP: number("min_p")},
		{XTCProbability: number("xtc_probability")}, {XTCThreshold: number("xtc_threshold")},
		{RepeatPenalty: number("penalty_repeat")}, {RepeatLastN: count("penalty_last_n")},
		{Mirostat: count("mirostat")}, {MirostatTau: number("mirostat_tau")}, {MirostatEta: number("mirostat_eta")},
		{Samplers: order},
	} {
		if err := one.Check(); err != nil {
			unusable = append(unusable, err)
		} else {
			s = s.Over(one)
		}
	}
	return s, unusable
}
