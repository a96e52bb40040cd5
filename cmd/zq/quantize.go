package main

import (
	"errors"

	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/quantize"
)

//nolint:lll // a struct tag cannot be wrapped
type quantizeCommand struct {
	modelFlags
	splitFlag
	reportFlag
	damageFlag
	TargetKLD       float64   `name:"target-kld" placeholder:"X" help:"Search for the smallest file whose closing check is at most this."`
	Output          string    `short:"o" placeholder:"FILE" help:"File to write (default: NAME-TYPE.gguf)."`
	Type            string    `placeholder:"MIX" help:"Named mix (default: Q4_K_M): Q2_K, Q2_K_S, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ1_S/M, IQ2_XXS/XS/S/M, IQ3_XXS/XS/S/M, IQ4_XS, IQ4_NL, MOE_IQ2, MXFP4_MOE, F16, BF16 or F32."`
	Imatrix         string    `placeholder:"FILE" help:"Importance matrix, from zq or llama.cpp."`
	Calibration     string    `placeholder:"TEXT" help:"Text to calibrate on (default: the built-in text)."`
	NoCalibration   bool      `help:"Weigh all columns alike."`
	Chunks          int       `placeholder:"N" help:"Calibrate on at most this many chunks of 512 tokens (default: all)."`
	Method          string    `default:"auto" help:"rtn (quick), awq (rtn with --fold), gptq (error feedback), best (gptq, gradient weights and a measured mix) or auto (best, where zq can run the model)."`
	Effort          string    `placeholder:"LEVEL" help:"quick, normal (the default) or max: how much calibration text the model writes for best. max also distils."`
	Mix             string    `default:"auto" help:"stock (llama.cpp's table), measured, or auto (the method's own)."`
	Size            byteCount `placeholder:"BYTES" help:"Most bytes in the file, such as 900M or 1.2G, for a measured mix."`
	BPW             float64   `name:"bpw" placeholder:"B" help:"Most bits per weight, for a measured mix."`
	AllowTypes      []string  `sep:"none" placeholder:"TYPE,..." help:"Tensor types that a measured mix may use besides its family."`
	SavePlan        string    `placeholder:"FILE" help:"Write each tensor's type as JSON."`
	Plan            string    `placeholder:"FILE" help:"Take each tensor's type from a saved plan."`
	Memory          byteCount `placeholder:"BYTES" help:"Keep at most this much of the activations in memory, and the rest on disk (default: 2G)."`
	Fold            bool      `help:"Fold searched channel scales into the weights. The original's adapters will not fit."`
	Rotate          bool      `help:"Rotate the matrices, which loses less. The file needs zq, or llama.cpp b11556 or later."`
	Pure            bool      `help:"Give every matrix the mix's base type."`
	TensorType      []string  `sep:"none" placeholder:"REGEX=TYPE" help:"Give matching tensors a type. May be repeated."`
	AllowRequantize bool      `help:"Accept a source that is already quantized."`
	DryRun          bool      `help:"Print the plan, from headers alone, and write nothing."`
	NoEval          bool      `help:"Skip the closing check."`
}

func (c *quantizeCommand) Run(in *invocation) error {
	if err := c.declareReport(in); err != nil {
		return err
	}
	in.settings.AllowDamaged = c.AllowDamaged
	result, err := quantize.Run(in.ctx, quantize.Options{
		Settings: in.settings, Model: c.model(), Output: c.Output,
		Type: c.Type, Method: c.Method, Fold: c.Fold, Mix: c.Mix, Pure: c.Pure, TensorTypes: c.TensorType,
		Effort: c.Effort, Rotate: c.Rotate,
		Imatrix: c.Imatrix, Calibration: c.Calibration, NoCalibration: c.NoCalibration, Chunks: c.Chunks,
		MaxBytes: int64(c.Size), BitsPerWeight: c.BPW, AllowTypes: commaList(c.AllowTypes),
		SavePlan: c.SavePlan, PlanFile: c.Plan, Memory: int64(c.Memory),
		AllowRequantize: c.AllowRequantize, DryRun: c.DryRun, NoEval: c.NoEval,
		ShardBytes: int64(c.SplitMaxSize), TargetKLD: c.TargetKLD,
	})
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
	if err := in.report(result, func() string { return report.Quantize(result) }); err != nil {
		return err
	}
	page := func() htmlpage.Page { return report.QuantizePage(result) }
	return c.writeReport(in, page, c.model(), in.settings.Adapters, written...)
}
