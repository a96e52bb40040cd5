package main

import (
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
)

type kernelFlags struct {
	Matrix []string `placeholder:"ROWSxCOLUMNS" help:"Shapes for \"bench kernels\" (default: 4096x4096)."`
	Tokens []int    `placeholder:"N" help:"Batch sizes for \"bench kernels\" (default: 1,8,512)."`
}

func (c *benchCommand) runKernels(in *invocation, format string) error {
	if c.hasModelOnlyFlags() || len(in.threads) > 1 || format != "table" && format != "json" {
		return usageerr.Errorf(`"bench kernels" takes only --type, --matrix, --tokens, -r, --json and one -t: ` +
			`for a model of that name, write ./kernels`)
	}
	result, err := kernelbench.Run(in.ctx, kernelbench.Options{
		Settings: in.settings, Types: commaList([]string{c.Type}), Shapes: commaList(c.Matrix),
		Tokens: c.Tokens, Repetitions: c.Repetitions,
	})
	if err != nil {
		return err
	}
	if err := in.report(result, func() string { return report.Kernels(result) }); err != nil {
		return err
	}
	return c.writeReport(in, func() htmlpage.Page { return report.KernelsPage(result) }, "", nil)
}
