package quantize

import (
	"cmp"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/modelfile/rekey"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// Options says what to quantize. Names may be in any letter case.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Output is the file to write; "" means NAME-TYPE.gguf in the current folder.
	Output string
	// Type is one of llama.cpp's named mixes; "" means that of PlanFile, or else Q4_K_M. Q2_K_L, Q3_K_XL, Q4_K_L,
	// Q5_K_L and Q6_K_L are Q2_K, Q3_K_L, Q4_K_M, Q5_K_M and Q6_K with the embedding and the output in Q8_0.
	Type string
	// Method is "rtn" (round to nearest), "awq" (rtn with Fold), "gptq" (GPTQ's error feedback),
	// "best" (gptq with weights from gradients, and a measured mix), or "auto" (also "")
	// for the release's choice: best where the model can be calibrated, and else rtn.
	Method string
	// Fold first scales the matrices' input channels, and divides the scales out of the
	// tensors before them. Adapters made for the original do not fit the result.
	Fold bool
	// Rotate stores the matrices in a basis without huge channels. Such a file loses less,
	// but runs only in what RotationNeeds names.
	Rotate bool
	// Effort is "quick", "normal" (also "") or "max": how much calibration text the model writes for best.
	// The last also distils the scales and norms.
	Effort string
	// Mix is "stock" for llama.cpp's table, "measured" to spend the bytes where they
	// lower the loss most, or "auto" (also "") for the method's own.
	Mix string
	// MaxBytes or BitsPerWeight, if not 0, is a measured mix's budget, in place of the
	// size of the stock mix.
	MaxBytes      int64
	BitsPerWeight float64
	// AllowTypes are tensor types that a measured mix may use besides those of Type's family.
	AllowTypes []string
	// MixSpeed, if not 0, is the least speed that a measured mix may have, as a share of the stock mix's.
	// That is an estimate of llama.cpp's decoding on a few x86 cores. With Rotate the default is 0.9,
	// unless a size or AllowTypes is given.
	MixSpeed float64
	// SavePlan is a JSON file to write each tensor's type to. PlanFile is such a file to
	// take them from, in place of a mix.
	SavePlan, PlanFile string
	// Pure gives every matrix the mix's base type.
	Pure bool
	// TensorTypes are overrides, REGEX=TYPE, that beat the mix and Pure. The first
	// that matches a tensor's name decides, and each must match some tensor.
	TensorTypes []string
	// TensorTypeFile has more of them, between spaces or on lines.
	TensorTypeFile string
	// OutputType and EmbeddingType are the types of those two matrices, and beat all else.
	OutputType, EmbeddingType string
	// Keys are changes to the file's metadata. The model is calibrated and checked with them.
	Keys job.Keys

	// Imatrix is an importance matrix file, and Calibration a text to compute one
	// from. With neither the built-in text is used, unless NoCalibration is set.
	Imatrix       string
	Calibration   string
	NoCalibration bool
	// Chunks is the most chunks to calibrate on; 0 means all.
	Chunks int
	// Memory is the most bytes for the job to take. Activations and weights that do not fit go to disk beside
	// the output. 0 allows 2 GB of activations, and weights as the machine has room.
	Memory int64

	// SharedWork, if not "", is a folder that keeps what the runs of one model and text have in
	// common: the gradients, and each family's costs.
	SharedWork string
	// TargetKLD, if not 0, searches for the smallest file whose closing check is at most that.
	TargetKLD float64

	// ShardBytes, if not 0, is the most in one file, as in package convert.
	ShardBytes int64
	// KeepSplit cuts the file where its source, a GGUF, is cut.
	KeepSplit bool
	// AllowRequantize permits a source that is already quantized.
	AllowRequantize bool
	// WriteMMProj also writes a checkpoint's vision tower, as mmproj-NAME-F16.gguf beside the output.
	WriteMMProj bool
	// DryRun only plans, from the model's headers.
	DryRun bool
	// NoEval skips the closing check.
	NoEval bool
}

// The values of Plan.Method and Plan.Mix.
const (
	auto = "auto"

	methodRTN  = "rtn"
	methodAWQ  = "awq"
	methodGPTQ = "gptq"
	methodBest = "best"

	stock    = "stock"
	measured = "measured"
	replayed = "plan"
)

// settled is Options, checked and parsed. Its Method and Mix are in lower case.
type settled struct {
	options   Options
	mix       mix.Mix
	overrides []mix.Override
	allowed   []gguf.Type
	saved     *planFile // or nil
	changes   rekey.Changes
	// effortGiven says that the Effort is not the default.
	effortGiven bool
}

// Validate returns what Run would find wrong before it opens the model.
func (o Options) Validate() error {
	_, err := o.settle()
	return err
}

func (o Options) settle() (s settled, err error) {
	var methodErr, mixErr, effortErr, typeErr error
	s.effortGiven = o.Effort != ""
	o.Effort, effortErr = usageerr.Choice("--effort", o.Effort, effortNormal, effortQuick, effortMax)
	o.Method, methodErr = usageerr.Choice("--method", o.Method, auto, methodRTN, methodAWQ, methodGPTQ, methodBest)
	o.Mix, mixErr = usageerr.Choice("--mix", o.Mix, auto, stock, measured)
	if o.Method == methodAWQ {
		o.Method, o.Fold = methodRTN, true
	}
	s.options = o
	if o.PlanFile != "" {
		s.saved, err = readPlan(o.PlanFile)
		if err != nil {
			return s, err
		}
		o.Type = cmp.Or(o.Type, s.saved.Type)
	}
	if s.effortGiven && (o.NoCalibration || o.Method == methodRTN || o.Method == methodGPTQ) {
		return s, usageerr.Errorf("--effort is for --method best: leave it out, or --method and --no-calibration")
	}
	s.mix, typeErr = parseMix(cmp.Or(o.Type, "Q4_K_M"))
	chunksErr := usageerr.NotNegative("--chunks", o.Chunks)
	if err := cmp.Or(typeErr, methodErr, mixErr, effortErr, chunksErr, o.contradiction()); err != nil {
		return s, err
	}
	s.overrides, err = o.readOverrides()
	if err != nil {
		return s, err
	}
	s.changes, err = rekey.Edits{Keys: o.Keys}.Read()
	if err != nil {
		return s, err
	}
	for _, name := range o.AllowTypes {
		t, err := gguf.ParseType(strings.TrimSpace(name))
		if err == nil {
			err = quantblock.Encodable(t)
		}
		if err != nil {
			return s, usageerr.Errorf("--allow-types: %w", err)
		}
		s.allowed = append(s.allowed, t)
	}
	return s, corpus.Check(o.Calibration)
}

// wantsMeasuring reports whether some option makes sense only with a measured mix.
func (o Options) wantsMeasuring() bool {
	return o.Mix == measured || o.MaxBytes != 0 || o.BitsPerWeight != 0 || len(o.AllowTypes) > 0 || o.MixSpeed != 0
}

// needsEngine reports whether the options ask for something that takes running the model.
func (o Options) needsEngine() bool {
	return o.Method == methodGPTQ || o.Method == methodBest || o.Fold || o.wantsMeasuring()
}

func (o Options) contradiction() error {
	const measuring = "--mix measured, --size, --bpw, --allow-types and --mix-speed"
	switch {
	case o.MaxBytes < 0 || o.Memory < 0 || o.ShardBytes < 0 || !(o.BitsPerWeight >= 0 && o.BitsPerWeight <= 64):
		return usageerr.Errorf("--size, --memory and --split-max-size cannot be negative, " +
			"and --bpw must be from 0 to 64")
	case !(o.MixSpeed >= 0):
		return usageerr.Errorf("--mix-speed is a share of the stock mix's speed, such as 0.9, and cannot be negative")
	case !(o.TargetKLD >= 0 && o.TargetKLD <= 100):
		return usageerr.Errorf("--target-kld must be above 0, and at most 100")
	case o.TargetKLD > 0 &&
		(o.MaxBytes != 0 || o.BitsPerWeight != 0 || o.PlanFile != "" || o.ShardBytes != 0 || o.DryRun || o.NoEval):
		return usageerr.Errorf("--target-kld chooses the size by checking whole files: " +
			"leave out --size, --bpw, --plan, --split-max-size, --dry-run and --no-eval")
	case o.KeepSplit && (o.ShardBytes != 0 || o.TargetKLD > 0):
		return usageerr.Errorf("--keep-split goes with neither --split-max-size nor --target-kld: leave one out")
	case o.MaxBytes != 0 && o.BitsPerWeight != 0:
		return usageerr.Errorf("--size and --bpw both set the budget: give one")
	case o.NoCalibration && (o.Imatrix != "" || o.Calibration != ""):
		return usageerr.Errorf("--no-calibration contradicts --imatrix and --calibration: leave one out")
	case o.NoCalibration && o.needsEngine():
		return usageerr.Errorf("--no-calibration leaves only --method rtn with --mix stock: leave it out")
	case o.wantsMeasuring() && (o.Method == methodRTN || o.Mix == stock || o.Pure || o.PlanFile != ""):
		return usageerr.Errorf("%s let zq choose the types, which --method rtn or awq, "+
			"--mix stock, --pure and --plan fix: give one kind", measuring)
	case o.Rotate && o.Fold:
		return usageerr.Errorf("--rotate and --fold (or --method awq) both tame huge channels: give one")
	case o.PlanFile != "" && (o.Pure || o.Mix == stock):
		return usageerr.Errorf("--plan gives every tensor's type: leave out --pure and --mix")
	}
	return nil
}
