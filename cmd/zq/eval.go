package main

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
)

// measureFlags are for the commands that evaluate and gate.
//
//nolint:lll // a struct tag cannot be wrapped
type measureFlags struct {
	File               []string `short:"f" sep:"none" placeholder:"TEXT" help:"File or folder of text, JSON, CSV or Parquet to score on; may be repeated (default: the built-in held-out text)."`
	Ctx                int      `short:"c" placeholder:"N" help:"Tokens in a scored chunk (default: 512)."`
	Task               []string `sep:"none" placeholder:"FILE" help:"A multiple-choice task: HellaSwag, WinoGrande, ARC, MMLU or rows of your own. May be repeated."`
	ToolCalls          string   `placeholder:"FILE" help:"Conversations with tools, on which to compare calls with the base's."`
	Items              int      `placeholder:"N" help:"Take at most this many items of each task (default: all)."`
	Rival              []string `sep:"none" placeholder:"MODEL" help:"Another's file, to measure on the same axes. No gate applies to it."`
	MaxKLD             *float64 `placeholder:"X" help:"Exit with 3 if the mean KL divergence is above this."`
	MaxKLDP99          *float64 `name:"max-kld-p99" placeholder:"X" help:"The same if the 99th percentile of the tokens' KL divergences is above this."`
	MaxPPLIncrease     *string  `name:"max-ppl-increase" placeholder:"N%" help:"The same if perplexity is further above the base's."`
	MinTop1            *string  `name:"min-top1" placeholder:"SHARE" help:"The same if top-1 agreement is below this, such as 0.9 or 90%."`
	MaxAccuracyDrop    *string  `placeholder:"N%" help:"The same if a task's accuracy is more points below the base's."`
	MinToolAgreement   *string  `placeholder:"SHARE" help:"The same if fewer of the base's calls are made."`
	MinCosine          *float64 `placeholder:"X" help:"The same if an embedder's mean cosine to the base is below this."`
	MinRankCorrelation *float64 `placeholder:"X" help:"The same if an embedder's or ranker's rank correlation with the base is below this."`
	reportFlag
}

// parseShare takes a percentage, or a number from 0 to 1.
func parseShare(flag string, text *string) (*float64, error) {
	if text == nil || strings.Contains(*text, "%") {
		return parsePercent(flag, text)
	}
	if value, err := strconv.ParseFloat(strings.TrimSpace(*text), 64); err == nil && value >= 0 && value <= 1 {
		return &value, nil
	}
	return nil, usageerr.Errorf("%s is %q: write a share such as 0.05, or a percentage such as 5%%", flag, *text)
}

func (f measureFlags) evaluation() (o eval.Options, err error) {
	o = eval.Options{
		Texts: f.File, Context: f.Ctx, Tasks: f.Task, ToolCalls: f.ToolCalls, Items: f.Items, Rivals: f.Rival,
		MaxKLD: f.MaxKLD, MaxKLDP99: f.MaxKLDP99, MinCosine: f.MinCosine, MinRankCorrelation: f.MinRankCorrelation,
	}
	var errs [4]error
	o.MaxPPLIncrease, errs[0] = parseShare("--max-ppl-increase", f.MaxPPLIncrease)
	o.MinTop1, errs[1] = parseShare("--min-top1", f.MinTop1)
	o.MaxAccuracyDrop, errs[2] = parseShare("--max-accuracy-drop", f.MaxAccuracyDrop)
	o.MinToolAgreement, errs[3] = parseShare("--min-tool-agreement", f.MinToolAgreement)
	return o, cmp.Or(errs[:]...)
}

//nolint:lll // a struct tag cannot be wrapped
type evalCommand struct {
	modelFlags
	More []string `arg:"" optional:"" help:"More candidates."`
	attentionFlags
	steerFlags
	measureFlags
	Base        string   `placeholder:"MODEL" help:"The model to compare with, or a file from --save-base or llama-perplexity."`
	BaseLora    []string `sep:"none" placeholder:"DIR[:SCALE]" help:"Merge an adapter into the base, as --lora does into the model."`
	SaveBase    string   `placeholder:"FILE" help:"Keep the base's pass over the texts."`
	Chunks      int      `placeholder:"N" help:"Score at most this many chunks of each text (default: all)."`
	ChunkChats  bool     `help:"Cut conversations into chunks, in place of scoring the assistant's turns."`
	Calibration string   `placeholder:"FILE" help:"The text or importance matrix that was calibrated on, to warn of an overlap."`
	ByLayer     bool     `help:"Show where the error enters."`
	ByPosition  bool     `help:"Show the KL divergence by position."`
	Worst       int      `placeholder:"N" help:"Show the tokens that moved most."`
	Check       bool     `help:"Also see that the model stops, and exit with 3 if any check fails."`
	CrossCheck  bool     `help:"Also run each candidate on both engines, and exit with 3 if they disagree."`
	Format      string   `default:"table" help:"table, json, markdown or junit."`
}

// Validate is called by kong.
func (c *evalCommand) Validate() error {
	if c.SaveBase != "" && c.model() == "" {
		return nil
	}
	return c.modelFlags.Validate()
}

func (c *evalCommand) Run(in *invocation) error {
	o, err := c.evaluation()
	format, formatErr := usageerr.Choice("--format", c.Format, "table", "json", "markdown", "junit")
	var adapterErr, steerErr error
	o.Settings, o.KVType = in.settings, c.KVType
	o.Model, o.Models = c.model(), c.More
	o.Base, o.SaveBase = c.Base, c.SaveBase
	o.Chunks, o.ChunkChats, o.Calibration = c.Chunks, c.ChunkChats, c.Calibration
	o.ByLayer, o.ByPosition, o.Worst = c.ByLayer, c.ByPosition, c.Worst
	o.Check, o.CrossCheck = c.Check, c.CrossCheck
	o.BaseAdapters, adapterErr = parseAdapters("--base-lora", c.BaseLora)
	o.Steering, steerErr = c.steering()
	models := slices.Concat([]string{c.model()}, c.More)
	if err := cmp.Or(err, formatErr, adapterErr, steerErr); err != nil {
		return err
	}
	if err := c.declareReport(in); err != nil {
		return err
	}
	result, err := eval.Run(in.ctx, o)
	if err != nil {
		return err
	}
	in.json = in.json || format == "json"
	whole := func() htmlpage.Page { return report.EvalPage(result, c.Rival, o.HasLimits()) }
	err = in.report(result, map[string]func() string{
		"table":    func() string { return evalText(result, o) },
		"markdown": func() string { return whole().Markdown() },
		"junit":    func() string { return report.EvalJUnit(result) },
	}[format])
	if err != nil {
		return err
	}
	if err := c.writeReport(in, whole, c.Base, o.BaseAdapters, models...); err != nil {
		return err
	}
	if result.Verdict == "fail" {
		return gateError{errors.New(strings.Join(result.Failures, "; "))}
	}
	return nil
}

// evalText begins with the file to ship, if there are several to choose from.
func evalText(r eval.Result, o eval.Options) string {
	advice := report.Advise(r, o.Rivals, o.HasLimits()).String()
	if advice == "" || len(o.Models) == 0 {
		return report.Eval(r)
	}
	return report.Printable(advice) + "\n\n" + report.Eval(r)
}
