package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/release"
)

//nolint:lll // a struct tag cannot be wrapped
type releaseCommand struct {
	modelFlags
	Output     string       `short:"o" placeholder:"DIR" help:"Folder to fill. The work is kept in DIR.zq-work."`
	Types      []string     `sep:"none" placeholder:"MIX,..." help:"Named mixes (default, without recipes and --fit: Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q3_K_M)."`
	Recipe     recipeTables `placeholder:"TABLE" help:"A file with a name, type, options and gates of its own, as a TOML table. In --config, each [[release.recipe]] is one."`
	Fit        byteCounts   `placeholder:"BYTES,..." help:"Make the best file that runs in each of these memories, such as 8G,16G,24G."`
	FitContext int          `placeholder:"N" help:"The context that --fit and the card leave room for (default: 8192)."`
	DryRun     bool         `help:"Print the plan, with its time, memory and disk, and write nothing."`
	calibrationFlags
	recipeFlags
	PublishCalibration bool   `help:"Leave the calibration tokens, from which the text can be read, in the importance matrix."`
	Name               string `placeholder:"NAME" help:"What the files' names begin with (default: the model's)."`
	License            string `placeholder:"ID" help:"The licence for the files and the card (default: the source's)."`
	CardTemplate       string `placeholder:"FILE" help:"Markdown with your own parts of the model card, and {{zq.card}} or the like for zq's."`
	Repo               string `placeholder:"OWNER/NAME" help:"The hub id that the release will have, for the card's commands."`
	EvalChunks         int    `default:"16" help:"Score at most this many chunks of each text."`
	measureFlags
	damageFlag
	Shards  int    `default:"1" help:"Compute the importance matrix in this many parts."`
	Prepare bool   `help:"Only fix the inputs and the kernels, and list the units of work."`
	Only    string `placeholder:"NAME" help:"Do one type's or recipe's work, and leave the folder alone."`
}

func (c *releaseCommand) Run(in *invocation) error {
	evaluation, err := c.evaluation()
	if err != nil {
		return err
	}
	if c.DryRun && c.Report != "" {
		return usageerr.Errorf("--dry-run measures nothing for --report: leave one out")
	}
	if err := c.declareReport(in); err != nil {
		return err
	}
	in.settings.AllowDamaged = c.AllowDamaged
	evaluation.Chunks = c.EvalChunks
	o := release.Options{
		Settings: in.settings, Model: c.model(), Folder: c.Output, Name: c.Name, License: c.License,
		Quantization: c.quantization(), Fit: c.Fit.list, FitContext: c.FitContext, DryRun: c.DryRun,
		Imatrix: c.Imatrix, Calibration: c.Calibration, NoCalibration: c.NoCalibration, Chunks: c.Chunks,
		PublishCalibration: c.PublishCalibration, CardTemplate: c.CardTemplate, Repository: c.Repo,
		Evaluation: evaluation, Shards: c.Shards, Prepare: c.Prepare, Only: c.Only,
	}
	if c.Types != nil {
		o.Types = commaList(c.Types)
	}
	o.Recipes, err = c.recipes()
	if err != nil {
		return err
	}
	in.collectEagerly(int64(c.Memory))
	result, err := release.Run(in.ctx, o)
	switch {
	case errors.Is(err, quantize.ErrTargetMissed):
		return gateError{err}
	case err != nil:
		return err
	case c.DryRun:
		return in.report(result, func() string { return releasePlanText(result) })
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

func releasePlanText(r release.Result) string {
	var files []report.PlannedFile
	for _, q := range r.Quants {
		files = append(files, report.PlannedFile{Path: q.Path, Plan: *q.Plan, Made: q.Reused})
	}
	return report.PlannedFiles(files) + "\n" + report.Estimate(*r.Estimate)
}
