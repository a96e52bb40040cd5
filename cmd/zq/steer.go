package main

import (
	"cmp"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/steer"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

type steerFlags struct {
	Steer      string  `placeholder:"FILE" help:"Directions to steer by: a control vector, or ds4's raw file."`
	SteerScale float64 `default:"1" help:"How far; a negative scale goes the other way."`
	SteerSite  string  `default:"ffn" help:"The output that a raw file is taken off: ffn or attention."`
}

func (f steerFlags) steering() (job.Steering, error) {
	site, err := usage.Choice("--steer-site", f.SteerSite, "ffn", "attention")
	if !(math.Abs(f.SteerScale) <= math.MaxFloat32) {
		err = usage.Errorf("--steer-scale must be a finite number")
	}
	return job.Steering{Path: f.Steer, Scale: f.SteerScale, Attention: site == "attention"}, err
}

type steerCommand struct {
	modelFlags
	Toward string `placeholder:"FILE" help:"Prompts, one a line, whose answers are of the wanted kind."`
	Away   string `placeholder:"FILE" help:"Prompts of the opposite kind."`
	Output string `short:"o" placeholder:"FILE" help:"File to write."`
	Raw    bool   `help:"Take the lines as they are, without the chat template."`
	As     string `default:"gguf" help:"gguf for a control vector, or raw for ds4's file."`
}

func (c *steerCommand) Run(in *invocation) error {
	format, err := usage.Choice("--as", c.As, "gguf", "raw")
	if c.Toward == "" || c.Away == "" || c.Output == "" {
		err = cmp.Or(err, usage.Errorf("give --toward, --away and -o"))
	}
	if err != nil {
		return err
	}
	result, err := steer.Build(in.ctx, steer.Options{
		Settings: in.settings, Model: c.model(), Toward: c.Toward, Away: c.Away, Raw: c.Raw, Output: c.Output, Removable: format == "raw",
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string {
		return reports.Printable(fmt.Sprintf("wrote %s, from %d and %d prompts", result.Output, result.Toward, result.Away)) + "\n"
	})
}
