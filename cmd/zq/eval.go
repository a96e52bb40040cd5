package main

import (
	"errors"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/usage"
)

type evalCommand struct {
	modelFlags
	attentionFlags
	Base               string   `placeholder:"MODEL" help:"The model to compare with."`
	BaseLora           []string `sep:"none" placeholder:"DIR[:SCALE]" help:"Merge an adapter into the base, as --lora does into the model."`
	File               []string `short:"f" sep:"none" placeholder:"TEXT" help:"Plain text or JSONL (default: the built-in held-out text)."`
	Ctx                int      `placeholder:"N" help:"Tokens in a chunk (default: 512)."`
	Chunks             int      `placeholder:"N" help:"Score at most this many chunks (default: all)."`
	MaxKLD             *float64 `placeholder:"X" help:"Exit with 3 if the mean KL divergence is above this."`
	MinCosine          *float64 `placeholder:"X" help:"Exit with 3 if an embedder's mean cosine to the base is below this."`
	MinRankCorrelation *float64 `placeholder:"X" help:"Exit with 3 if an embedder's or ranker's rank correlation with the base is below this."`
}

func (c *evalCommand) Run(in *invocation) error {
	o := eval.Options{Settings: in.settings, Model: c.model(), Base: c.Base, Context: c.Ctx, Chunks: c.Chunks, KVType: c.KVType, MaxKLD: c.MaxKLD}
	o.MinCosine, o.MinRankCorrelation = c.MinCosine, c.MinRankCorrelation
	if len(c.File) > 1 { // taking the last would gate on less than was asked
		return usage.Errorf("-f is given %d times: evaluate one text at a time", len(c.File))
	}
	if len(c.File) == 1 {
		o.Text = c.File[0]
	}
	var err error
	if o.BaseAdapters, err = parseAdapters("--base-lora", c.BaseLora); err != nil {
		return err
	}
	result, err := eval.Run(in.ctx, o)
	if err == nil {
		err = in.report(result, func() string { return reports.Eval(result) })
	}
	if err == nil && result.Verdict == "fail" {
		return gateError{errors.New(strings.Join(result.Failures, "; "))}
	}
	return err
}
