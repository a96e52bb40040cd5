package main

import (
	"fmt"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/report"
)

//nolint:lll // a struct tag cannot be wrapped
type convertCommand struct {
	modelFlags
	splitFlag
	keyFlags
	Output      string `short:"o" aliases:"outfile" placeholder:"FILE" help:"File to write (default: NAME-TYPE.gguf)."`
	Type        string `default:"auto" aliases:"outtype" help:"auto (the stored precision), f32, f16, bf16 or q8_0."`
	AdapterBase string `name:"base" placeholder:"MODEL" help:"The base of an adapter that is converted (default: the one that it names)."`
	Verify      bool   `help:"Read the output back and compare it with the source. On a difference, write nothing and exit with 3."`
}

func (c *convertCommand) Run(in *invocation) error {
	result, err := convert.Run(in.ctx, convert.Options{
		Settings: in.settings, Model: c.model(), Output: c.Output, Type: c.Type, Base: c.AdapterBase,
		ShardBytes: int64(c.SplitMaxSize), Verify: c.Verify, Keys: c.keys(),
	})
	if err == nil {
		err = in.report(result, func() string { return report.Convert(result) })
	}
	if err == nil && result.Verdict == "fail" {
		return gateError{fmt.Errorf("%s would differ from its source, so it is not written: %s",
			result.Output, result.Verification.Differences[0])}
	}
	return err
}
