package main

import (
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/quantize"
)

// calibrationFlags are for quantize, and for a release as a whole.
//
//nolint:lll // a struct tag cannot be wrapped
type calibrationFlags struct {
	Imatrix       string `placeholder:"FILE" help:"Importance matrix, from zq or llama.cpp."`
	Calibration   string `placeholder:"TEXT" help:"Text to calibrate on (default: the built-in text)."`
	NoCalibration bool   `help:"Weigh all columns alike."`
	Chunks        int    `placeholder:"N" help:"Calibrate on at most this many chunks of 512 tokens (default: all)."`
}

// recipeFlags say how one file is made. Each recipe of a release may have its own.
//
//nolint:lll // a struct tag cannot be wrapped
type recipeFlags struct {
	Method             string    `default:"auto" help:"rtn (quick), awq (rtn with --fold), gptq (error feedback), best (gptq, gradient weights and a measured mix) or auto (best, where zq can run the model)."`
	Effort             string    `placeholder:"LEVEL" help:"quick, normal (the default) or max: how much calibration text the model writes for best. max also distils."`
	Mix                string    `default:"auto" help:"stock (llama.cpp's table), measured, or auto (the method's own)."`
	Size               byteCount `placeholder:"BYTES" help:"Most bytes in the file, such as 900M or 1.2G, for a measured mix."`
	BPW                float64   `name:"bpw" placeholder:"B" help:"Most bits per weight, for a measured mix."`
	TargetKLD          float64   `name:"target-kld" placeholder:"X" help:"Search for the smallest file whose closing check is at most this."`
	AllowTypes         []string  `sep:"none" placeholder:"TYPE,..." help:"Tensor types that a measured mix may use besides its family."`
	MixSpeed           float64   `placeholder:"SHARE" help:"Keep a measured mix to this share of the stock mix's speed in llama.cpp on a few x86 cores (default: 0.9 with --rotate)."`
	SavePlan           string    `placeholder:"FILE" help:"Write each tensor's type as JSON."`
	Plan               string    `placeholder:"FILE" help:"Take each tensor's type from a saved plan."`
	Memory             byteCount `placeholder:"BYTES" help:"Keep the job within this much memory. Activations and weights that do not fit go to disk."`
	Fold               bool      `help:"Fold searched channel scales into the weights. The original's adapters will not fit."`
	Rotate             bool      `help:"Rotate the matrices, which loses less. The file needs zq, or llama.cpp b11556 or later."`
	Pure               bool      `help:"Give every matrix the mix's base type."`
	TensorType         []string  `sep:"none" placeholder:"REGEX=TYPE" help:"Give matching tensors a type. May be repeated."`
	TensorTypeFile     string    `placeholder:"FILE" help:"Take more of those from a file, between spaces or on lines."`
	OutputTensorType   string    `placeholder:"TYPE" help:"The type of the output matrix."`
	TokenEmbeddingType string    `placeholder:"TYPE" help:"The type of the embedding."`
	AllowRequantize    bool      `help:"Accept a source that is already quantized."`
	KeepSplit          bool      `help:"Write the same shards as the source, a GGUF, has."`
	splitFlag
	keyFlags
}

func (f recipeFlags) quantization() quantize.Options {
	return quantize.Options{
		Method: f.Method, Effort: f.Effort, Mix: f.Mix, Fold: f.Fold, Rotate: f.Rotate, Pure: f.Pure,
		MaxBytes: int64(f.Size), BitsPerWeight: f.BPW, TargetKLD: f.TargetKLD, AllowTypes: commaList(f.AllowTypes),
		MixSpeed: f.MixSpeed, SavePlan: f.SavePlan, PlanFile: f.Plan, Memory: int64(f.Memory),
		TensorTypes: f.TensorType, TensorTypeFile: f.TensorTypeFile,
		OutputType: f.OutputTensorType, EmbeddingType: f.TokenEmbeddingType,
		AllowRequantize: f.AllowRequantize, KeepSplit: f.KeepSplit, ShardBytes: int64(f.SplitMaxSize), Keys: f.keys(),
	}
}

//nolint:lll // a struct tag cannot be wrapped
type quantizeCommand struct {
	modelFlags
	More   []string `arg:"" optional:"" name:"out-and-type" help:"[OUT] TYPE [THREADS], as llama-quantize takes them."`
	Output string   `short:"o" placeholder:"FILE" help:"File to write (default: NAME-TYPE.gguf)."`
	Type   string   `placeholder:"MIX" help:"Named mix (default: Q4_K_M): Q2_K, Q2_K_S, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, Q6_K, Q2_K_L, Q3_K_XL, Q4_K_L, Q5_K_L, Q6_K_L, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ1_S/M, IQ2_XXS/XS/S/M, IQ3_XXS/XS/S/M, IQ4_XS, IQ4_NL, MOE_IQ2, MXFP4_MOE, F16, BF16 or F32."`
	calibrationFlags
	recipeFlags
	DryRun bool `help:"Print the plan, with its time, memory and disk, and write nothing."`
	NoEval bool `help:"Skip the closing check."`
	reportFlag
	damageFlag
}

// takeArguments reads llama-quantize's [OUT] TYPE [THREADS].
func (c *quantizeCommand) takeArguments(in *invocation) error {
	rest := c.More
	if len(rest) == 0 {
		return nil
	}
	if _, err := typeArgument(rest[0]); err != nil && len(rest) > 1 {
		if c.Output != "" && c.Output != rest[0] {
			return usageerr.Errorf("there are two outputs, %q and -o %q: give one", rest[0], c.Output)
		}
		c.Output, rest = rest[0], rest[1:]
	}
	typ, err := typeArgument(rest[0])
	if err != nil {
		return usageerr.Errorf("after the model come [OUT] TYPE [THREADS], or -o and --type: %w", err)
	}
	if given, _ := quantize.ParseType(c.Type); c.Type != "" && given != typ {
		return usageerr.Errorf("there are two types, %s and --type %s: give one", typ, c.Type)
	}
	c.Type = typ
	if len(rest) == 1 {
		return nil
	}
	threads, err := strconv.Atoi(rest[1])
	if err != nil || len(rest) > 2 || threads < 0 || threads > maxThreads {
		return usageerr.Errorf("after the type comes only a number of threads, up to %d, and not %q",
			maxThreads, strings.Join(rest[1:], " "))
	}
	in.settings.Threads = threads
	return nil
}

// typeArgument also takes a mix by its value of general.file_type.
func typeArgument(text string) (string, error) {
	for _, name := range mix.Names() {
		if m, _ := mix.Parse(name); text == fmt.Sprint(m.FileType) {
			return name, nil
		}
	}
	return quantize.ParseType(text)
}

func (c *quantizeCommand) Run(in *invocation) error {
	if err := c.takeArguments(in); err != nil {
		return err
	}
	if err := c.declareReport(in); err != nil {
		return err
	}
	in.settings.AllowDamaged = c.AllowDamaged
	o := c.quantization()
	o.Settings, o.Model, o.Output, o.Type = in.settings, c.model(), c.Output, c.Type
	o.Imatrix, o.Calibration, o.NoCalibration, o.Chunks = c.Imatrix, c.Calibration, c.NoCalibration, c.Chunks
	o.DryRun, o.NoEval, o.WriteMMProj = c.DryRun, c.NoEval, true
	in.collectEagerly(int64(c.Memory))
	result, err := quantize.Run(in.ctx, o)
	switch {
	case errors.Is(err, quantize.ErrTargetMissed):
		return gateError{err}
	case errors.Is(err, quantize.ErrDamaged) && in.json: // the message has the figure, but a script needs them all
		return errors.Join(err, in.report(result, nil))
	case err != nil:
		return err
	}
	var written []string
	if !c.DryRun {
		written = []string{result.Output}
	}
	if err := in.report(result, func() string { return quantizeText(result) }); err != nil {
		return err
	}
	page := func() htmlpage.Page { return report.QuantizePage(result) }
	return c.writeReport(in, page, c.model(), in.settings.Adapters, written...)
}

func quantizeText(r quantize.Result) string {
	if r.Estimate == nil {
		return report.Quantize(r)
	}
	return report.Quantize(r) + "\n" + report.Estimate(*r.Estimate)
}

// collectEagerly keeps a long job's garbage to a quarter of its data. Its heap is a few large arrays, so a collection
// costs little. Near the memory that the job may take, it keeps less.
// It leaves alone a process that is not the command's own.
func (in *invocation) collectEagerly(memory int64) {
	if in.executable == "" {
		return
	}
	if in.getenv("GOGC") == "" {
		debug.SetGCPercent(25)
	}
	collectWithin(memory)
}
