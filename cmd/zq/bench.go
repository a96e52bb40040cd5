package main

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
)

//nolint:lll // a struct tag cannot be wrapped
type benchCommand struct {
	modelFlags
	flashFlag
	Shape         string        `placeholder:"NAME" help:"A random model in place of MODEL: qwen3-0.6b, qwen3-4b, qwen3-moe, qwen3.5-0.8b, qwen3.5-4b, qwen3.5-moe, gemma4-e2b, gemma4-moe, gpt-oss or llama3-8b."`
	Type          string        `placeholder:"MIX" help:"The named mixes of --shape (default: Q4_K_M), or the tensor types of \"bench kernels\" (default: all)."`
	Save          string        `placeholder:"FILE" help:"Keep the model of --shape as a GGUF file."`
	Prompts       []int         `name:"n-prompt" short:"p" default:"512" help:"Prompt lengths; 0 skips the test."`
	Decodes       []int         `name:"n-gen" short:"n" default:"128" help:"Numbers of tokens to generate; 0 skips the test."`
	Depths        []int         `name:"n-depth" short:"d" default:"0" help:"Numbers of tokens already in the context."`
	Streams       []int         `default:"1" help:"Numbers of sequences to decode together."`
	KVTypes       []string      `name:"kv-type" placeholder:"TYPE" help:"Types of the KV cache: auto, f32, f16 or q8_0."`
	Repetitions   int           `short:"r" default:"5" help:"Repetitions of each test."`
	Peer          string        `placeholder:"PATH" help:"A llama-bench or another zq to take turns with."`
	PeerArg       []string      `sep:"none" allow:"flags" placeholder:"ARG" help:"One more argument for the peer. May be repeated."`
	Baseline      string        `placeholder:"FILE" help:"Compare with the figures that --save-baseline stored."`
	SaveBaseline  string        `placeholder:"FILE" help:"Store the figures."`
	MaxRegression *string       `placeholder:"N%" help:"Exit with 3 if a test is surely slower than the peer or the baseline by more than this."`
	TimeLimit     time.Duration `default:"5m" help:"How long to add rounds while a verdict is unclear."`
	Inconclusive  string        `default:"pass" help:"What a verdict that stays unclear counts as: pass or fail."`
	Format        string        `default:"table" help:"table, json, markdown, go (for benchstat) or junit."`
	kernelFlags
	loadFlags
	reportFlag
}

// Validate is called by kong.
func (c *benchCommand) Validate() error {
	if c.Shape != "" && c.model() == "" || c.URL != "" {
		return nil
	}
	return c.modelFlags.Validate()
}

// parsePercent insists on the sign, since 0.05 could mean 5% or a hundredth of that.
func parsePercent(flag string, text *string) (*float64, error) {
	if text == nil {
		return nil, nil
	}
	number, signed := strings.CutSuffix(strings.TrimSpace(*text), "%")
	value, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil || math.IsNaN(value) || !signed && value != 0 {
		return nil, usageerr.Errorf("%s is %q, which is not a percentage: write one such as 5%%", flag, *text)
	}
	return new(value / 100), nil
}

func (c *benchCommand) Run(in *invocation) error {
	if c.Repetitions == 0 { // to bench.Run it would mean the default
		return usageerr.Errorf("-r is 0, but a test needs at least 1 repetition")
	}
	regression, percentErr := parsePercent("--max-regression", c.MaxRegression)
	format, formatErr := usageerr.Choice("--format", c.Format, "table", "json", "markdown", "go", "junit")
	unclear, unclearErr := usageerr.Choice("--inconclusive", c.Inconclusive, "pass", "fail")
	if err := cmp.Or(percentErr, formatErr, unclearErr); err != nil {
		return err
	}
	if err := c.declareReport(in); err != nil {
		return err
	}
	in.json = in.json || format == "json"
	if in.json && format != "json" && format != "table" {
		return usageerr.Errorf("--json contradicts --format %s: give one", format)
	}
	if c.URL != "" {
		return c.runLoad(in, format)
	}
	if c.Argument == "kernels" {
		return c.runKernels(in, format)
	}
	if c.Matrix != nil || c.Tokens != nil {
		return usageerr.Errorf(`--matrix and --tokens are for "bench kernels": for a model, use -p and --streams`)
	}
	result, err := bench.Run(in.ctx, bench.Options{
		Settings: in.settings, Model: c.model(), Shape: c.Shape, Type: c.Type, Save: c.Save,
		Prompts: c.Prompts, Decodes: c.Decodes, Depths: c.Depths, Repetitions: c.Repetitions,
		Streams: c.Streams, KVTypes: commaList(c.KVTypes), ThreadCounts: in.threads,
		Peer: c.Peer, PeerArguments: c.PeerArg, Self: in.executable,
		Baseline: c.Baseline, SaveBaseline: c.SaveBaseline,
		MaxRegression: regression, TimeLimit: cmp.Or(c.TimeLimit, time.Nanosecond), // 0 adds no rounds
	})
	if err != nil {
		return err
	}
	strict := unclear == "fail"
	write := map[string]func(bench.Result) string{
		"table": report.Bench, "markdown": report.BenchMarkdown, "go": report.BenchGo,
		"junit": func(r bench.Result) string { return report.BenchJUnit(r, strict) },
	}[format]
	if err := in.report(result.Rows, func() string { return write(result) }); err != nil {
		return err
	}
	if err := c.writeReport(in, func() htmlpage.Page { return report.BenchPage(result) }, "", nil); err != nil {
		return err
	}
	return benchVerdict(in, result, regression, strict)
}

// hasModelOnlyFlags reports whether a flag is set that neither "bench kernels" nor "bench serve" takes.
func (c *benchCommand) hasModelOnlyFlags() bool {
	return c.Shape+c.Save+c.Peer+c.Baseline+c.SaveBaseline != "" || c.MaxRegression != nil
}

func benchVerdict(in *invocation, result bench.Result, regression *float64, strict bool) error {
	var tests []string
	for _, row := range result.Rows {
		if row.Verdict == result.Verdict {
			tests = append(tests, report.BenchTest(result, row)+" has a ratio of "+report.BenchRatio(row))
		}
	}
	switch figures := strings.Join(tests, ", and "); result.Verdict {
	case "fail":
		err := fmt.Errorf("the speed fell by more than --max-regression %.4g%%: %s", 100**regression, figures)
		return gateError{err}
	case "inconclusive":
		err := fmt.Errorf("the gate is inconclusive: %s; raise --time-limit, or use a quieter machine", figures)
		if strict {
			return gateError{err}
		}
		in.settings.Progress.Warnf("%v", err)
	}
	return nil
}
