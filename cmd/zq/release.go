package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/release"
)

//nolint:lll // a struct tag cannot be wrapped
type releaseCommand struct {
	modelFlags
	Output             string   `short:"o" placeholder:"DIR" help:"Folder to fill. The work is kept in DIR.zq-work."`
	Types              []string `sep:"none" placeholder:"MIX,..." help:"Named mixes (default: Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q3_K_M)."`
	Method             string   `default:"auto" help:"As in quantize."`
	Effort             string   `placeholder:"LEVEL" help:"As in quantize."`
	Rotate             bool     `help:"Rotate the matrices, which loses less. The files need zq, or llama.cpp b11556 or later."`
	Calibration        string   `placeholder:"TEXT" help:"Text to calibrate on (default: the built-in text)."`
	Chunks             int      `placeholder:"N" help:"Calibrate on at most this many chunks (default: all)."`
	PublishCalibration bool     `help:"Leave the calibration tokens, from which the text can be read, in the importance matrix."`
	Name               string   `placeholder:"NAME" help:"What the files' names begin with (default: the model's)."`
	License            string   `placeholder:"ID" help:"The licence for the model card (default: the source's)."`
	splitFlag
	EvalChunks int `default:"16" help:"Score at most this many chunks of each text."`
	measureFlags
	damageFlag
	Shards  int    `default:"1" help:"Compute the importance matrix in this many parts."`
	Prepare bool   `help:"Only fix the inputs and the kernels, and list the units of work."`
	Only    string `placeholder:"MIX" help:"Do one type's work, and leave the folder alone."`
}

func (c *releaseCommand) Run(in *invocation) error {
	evaluation, err := c.evaluation()
	if err != nil {
		return err
	}
	if err := c.declareReport(in); err != nil {
		return err
	}
	in.settings.AllowDamaged = c.AllowDamaged
	evaluation.Chunks = c.EvalChunks
	o := release.Options{
		Settings: in.settings, Model: c.model(), Folder: c.Output, Name: c.Name, License: c.License,
		Method: c.Method, Effort: c.Effort, Rotate: c.Rotate, Calibration: c.Calibration, Chunks: c.Chunks,
		PublishCalibration: c.PublishCalibration, ShardBytes: int64(c.SplitMaxSize),
		Evaluation: evaluation, Shards: c.Shards, Prepare: c.Prepare, Only: c.Only,
	}
	if c.Types != nil {
		o.Types = commaList(c.Types)
	}
	result, err := release.Run(in.ctx, o)
	if err != nil {
		return err
	}
	var paths, failures []string
	for _, q := range result.Quants {
		paths = append(paths, q.Path)
		failures = append(failures, q.Evaluation.Failures...)
	}
	whole := func() htmlpage.Page { return releasePage(c.model(), result) }
	if err := in.report(result, func() string { return releaseText(result) }); err != nil {
		return err
	}
	if err := c.writeReport(in, whole, c.model(), in.settings.Adapters, paths...); err != nil || failures == nil {
		return err
	}
	if result.Published {
		return gateError{fmt.Errorf("some files are kept out of %s: %s", result.Folder, strings.Join(failures, "; "))}
	}
	return gateError{fmt.Errorf("%s is left as it was: %s", result.Folder, strings.Join(failures, "; "))}
}

func releaseText(r release.Result) (text string) {
	if r.Work != nil {
		return fmt.Sprintf("%d shards and %d types are to be done: --json lists them\n",
			len(r.Work.Shards), len(r.Work.Types))
	}
	for _, q := range r.Quants {
		text += report.Printable(fmt.Sprintf("%-8s %s  %s", q.Type, q.Evaluation.Verdict, q.Path)) + "\n"
	}
	if slices.ContainsFunc(r.Quants, func(q release.Quant) bool { return q.Rotated }) {
		text += "The files are rotated, so they need " + quantize.RotationNeeds + ".\n"
	}
	return report.Eval(r.Evaluation) + text
}
