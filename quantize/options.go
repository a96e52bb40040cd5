package quantize

import (
	"cmp"

	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/mix"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// Options says what to quantize. Names may be in any letter case.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Output is the file to write; "" means NAME-TYPE.gguf in the current folder.
	Output string
	// Type is one of llama.cpp's named mixes; "" means Q4_K_M.
	Type string
	// Method is "rtn", or "auto" (also "") for the best that the release has.
	Method string
	// Mix is "stock" for llama.cpp's table, or "auto" (also "") for the best that the
	// release has. Method "rtn" implies "stock".
	Mix string
	// Pure gives every matrix the mix's base type.
	Pure bool
	// TensorTypes are overrides, REGEX=TYPE, that beat the mix and Pure. The first
	// that matches a tensor's name decides, and each must match some tensor.
	TensorTypes []string

	// Imatrix is an importance matrix file, and Calibration a text to compute one
	// from. With neither the built-in text is used, unless NoCalibration is set.
	Imatrix       string
	Calibration   string
	NoCalibration bool
	// Chunks is the most chunks to calibrate on; 0 means all.
	Chunks int

	// AllowRequantize permits a source that is already quantized.
	AllowRequantize bool
	// DryRun only plans, from the model's headers.
	DryRun bool
	// NoEval skips the closing check.
	NoEval bool
}

// settled is Options, checked and parsed.
type settled struct {
	options   Options
	mix       mix.Mix
	overrides []mix.Override
}

func (o Options) settle() (settled, error) {
	s := settled{options: o}
	_, methodErr := usage.Choice("--method", o.Method, "auto", "rtn")
	_, mixErr := usage.Choice("--mix", o.Mix, "auto", "stock")
	var typeErr error
	s.mix, typeErr = mix.Parse(cmp.Or(o.Type, "Q4_K_M"))
	if err := cmp.Or(usage.Mark(typeErr), methodErr, mixErr, usage.NotNegative("--chunks", o.Chunks)); err != nil {
		return s, err
	}
	for _, text := range o.TensorTypes {
		override, err := mix.ParseOverride(text)
		if err != nil {
			return s, usage.Mark(err)
		}
		s.overrides = append(s.overrides, override)
	}
	if o.NoCalibration && (o.Imatrix != "" || o.Calibration != "") {
		return s, usage.Errorf("--no-calibration contradicts --imatrix and --calibration: leave one out")
	}
	return s, corpus.Check(o.Calibration)
}
