package main

import (
	"github.com/zenlm/zq/internal/kernelbench"
	"github.com/zenlm/zq/internal/page"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/usage"
)

type kernelFlags struct {
	Matrix []string `placeholder:"ROWSxCOLUMNS" help:"Shapes for \"bench kernels\" (default: 4096x4096)."`
	Tokens []int    `placeholder:"N" help:"Batch sizes for \"bench kernels\" (default: 1,8,512)."`
}

func (c *benchCommand) runKernels(in *invocation, format string) error {
	if c.Shape+c.Save+c.Peer+c.Baseline+c.SaveBaseline != "" || c.MaxRegression != nil || len(in.threads) > 1 || format != "table" && format != "json" {
		return usage.Errorf(`"bench kernels" takes only --type, --matrix, --tokens, -r, --json and one -t: for a model of that name, write ./kernels`)
	}
	result, err := kernelbench.Run(in.ctx, kernelbench.Options{
		Settings: in.settings, Types: commaList([]string{c.Type}), Shapes: commaList(c.Matrix), Tokens: c.Tokens, Repetitions: c.Repetitions,
	})
	if err != nil {
		return err
	}
	if err := in.report(result, func() string { return reports.Kernels(result) }); err != nil {
		return err
	}
	return c.writeReport(in, func() page.Page { return reports.KernelsPage(result) }, "", nil)
}
