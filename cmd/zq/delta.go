package main

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/modelfile/rekey"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/quantize/delta"
)

//nolint:lll // a struct tag cannot be wrapped
type deltaCommand struct {
	Action      string    `arg:"" help:"create or apply."`
	BaseModel   string    `arg:"" name:"base" help:"The base: a GGUF file, a checkpoint folder or a hub id."`
	Other       string    `arg:"" name:"fine|delta" help:"The fine-tune to create from, or the delta to apply."`
	Output      string    `short:"o" placeholder:"FILE" help:"File to write (default: NAME.delta, or NAME-TYPE.gguf)."`
	Bits        int       `placeholder:"N" help:"create: 1 or 2 bits a weight (default: 1)."`
	Lossless    bool      `help:"create: keep every bit."`
	Calibration string    `placeholder:"TEXT" help:"Text of the fine-tune's kind to calibrate on (default: the built-in text)."`
	Chunks      int       `placeholder:"N" help:"Calibrate on at most this many chunks (default: all)."`
	Memory      byteCount `placeholder:"BYTES" help:"As in quantize."`
	NoEval      bool      `help:"Skip the closing check."`
	Type        string    `placeholder:"TYPE" help:"apply: a type of convert or of quantize (default: the fine-tune's)."`
	Method      string    `default:"auto" help:"apply: as in quantize."`
	damageFlag
	keyFlags
}

func (c *deltaCommand) Run(in *invocation) error {
	action, err := usageerr.Choice("the action", c.Action, "create", "apply")
	if err != nil {
		return err
	}
	if action == "apply" {
		return c.apply(in)
	}
	if !(rekey.Edits{Keys: c.keys()}).None() {
		return usageerr.Errorf("a delta keeps its fine-tune's keys: give --set and --metadata to \"zq delta apply\"")
	}
	result, err := delta.Run(in.ctx, delta.Options{
		Settings: in.settings, Base: c.BaseModel, Fine: c.Other, Output: c.Output, Bits: c.Bits, Lossless: c.Lossless,
		Calibration: c.Calibration, Chunks: c.Chunks, Memory: int64(c.Memory), NoEval: c.NoEval,
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string { return report.Delta(result) })
}

func (c *deltaCommand) apply(in *invocation) error {
	settings := in.settings
	settings.AllowDamaged = c.AllowDamaged
	settings.Adapters = slices.Insert(settings.Adapters, 0, job.Adapter{Path: c.Other, Delta: true})
	if slices.Contains([]string{"", "auto", "f32", "f16", "bf16", "q8_0"}, strings.ToLower(c.Type)) {
		result, err := convert.Run(in.ctx, convert.Options{
			Settings: settings, Model: c.BaseModel, Output: c.Output, Type: c.Type, Keys: c.keys(),
		})
		if err != nil {
			return err
		}
		return in.report(result, func() string { return report.Convert(result) })
	}
	result, err := quantize.Run(in.ctx, quantize.Options{
		Settings: settings, Model: c.BaseModel, Output: c.Output, Type: c.Type, Method: c.Method,
		Calibration: c.Calibration, Chunks: c.Chunks, Memory: int64(c.Memory), NoEval: c.NoEval, Keys: c.keys(),
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string { return report.Quantize(result) })
}

func (in *invocation) describeDelta(path string) error {
	file, err := deltafile.Open(path)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	defer func() { _ = file.Close() }() // it was only read
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	summary := file.Summary()
	summary.Path, summary.Bytes = path, info.Size()
	return in.report(summary, func() string { return report.DeltaInfo(summary) })
}
