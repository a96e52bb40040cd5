package main

import (
	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/reports"
)

type convertCommand struct {
	modelFlags
	Output string `short:"o" placeholder:"FILE" help:"File to write (default: NAME-TYPE.gguf)."`
	Type   string `default:"auto" help:"auto (the stored precision), f32, f16, bf16 or q8_0."`
}

func (c *convertCommand) Run(in *invocation) error {
	result, err := convert.Run(in.ctx, convert.Options{Settings: in.settings, Model: c.model(), Output: c.Output, Type: c.Type})
	if err != nil {
		return err
	}
	return in.report(result, func() string { return reports.Convert(result) })
}
