package sample

import "cmp"

// Plain is the common settings as the library and the browser take them: without pointers, so that a zero
// stands for a setting that is not given.
type Plain struct {
	Temperature, TopP, MinP, RepeatPenalty float64
	TopK                                   int
	RepeatLastN                            *int
	Seed                                   *uint64
	// ModelSampling takes what is not given from the model, and else from llama.cpp, as "zq run" does. Without
	// it, a step that is not given is off, and the temperature is 0.
	ModelSampling bool
}

// Settings returns the same in full. They are for a request whose defaults are LlamaDefaults.
func (p Plain) Settings() Settings {
	s := Settings{
		Temperature: unlessZero(p.Temperature), TopK: unlessZero(p.TopK), TopP: unlessZero(p.TopP),
		MinP: unlessZero(p.MinP), RepeatPenalty: unlessZero(p.RepeatPenalty), RepeatLastN: p.RepeatLastN,
	}
	if p.Seed != nil {
		s.Seed = new(int64(*p.Seed))
	}
	if p.ModelSampling {
		return s
	}
	s.Temperature = cmp.Or(s.Temperature, new(0.0))
	return s.Over(Neutral())
}

func unlessZero[T int | float64](value T) *T {
	if value == 0 {
		return nil
	}
	return &value
}
