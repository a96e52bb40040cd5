package main

import (
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/quantize"
)

type quantizeCommand struct {
	modelFlags
	Output          string   `short:"o" placeholder:"FILE" help:"File to write (default: NAME-TYPE.gguf)."`
	Type            string   `placeholder:"MIX" help:"Named mix (default: Q4_K_M): Q2_K, Q2_K_S, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, F16, BF16 or F32."`
	Imatrix         string   `placeholder:"FILE" help:"Importance matrix, from zq or llama.cpp."`
	Calibration     string   `placeholder:"TEXT" help:"Text to calibrate on (default: the built-in text)."`
	NoCalibration   bool     `help:"Weigh all columns alike."`
	Chunks          int      `placeholder:"N" help:"Calibrate on at most this many chunks of 512 tokens (default: all)."`
	Method          string   `default:"auto" help:"auto (the best of this release) or rtn."`
	Mix             string   `default:"auto" help:"auto (the best of this release) or stock (llama.cpp's table)."`
	Pure            bool     `help:"Give every matrix the mix's base type."`
	TensorType      []string `sep:"none" placeholder:"REGEX=TYPE" help:"Give matching tensors a type. May be repeated."`
	AllowRequantize bool     `help:"Accept a source that is already quantized."`
	DryRun          bool     `help:"Print the plan, from headers alone, and write nothing."`
	NoEval          bool     `help:"Skip the closing check."`
}

func (c *quantizeCommand) Run(in *invocation) error {
	result, err := quantize.Run(in.ctx, quantize.Options{
		Settings: in.settings, Model: c.model(), Output: c.Output,
		Type: c.Type, Method: c.Method, Mix: c.Mix, Pure: c.Pure, TensorTypes: c.TensorType,
		Imatrix: c.Imatrix, Calibration: c.Calibration, NoCalibration: c.NoCalibration, Chunks: c.Chunks,
		AllowRequantize: c.AllowRequantize, DryRun: c.DryRun, NoEval: c.NoEval,
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string { return reports.Quantize(result) })
}
