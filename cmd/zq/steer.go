package main

import (
	"cmp"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine/steering"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/job"
)

type steerFlags struct {
	Steer      string  `placeholder:"FILE" help:"Directions to steer by: a control vector, or ds4's raw file."`
	SteerScale float64 `default:"1" help:"How far; a negative scale goes the other way."`
	SteerSite  string  `default:"ffn" help:"The output that a raw file is taken off: ffn or attention."`
}

func (f steerFlags) steering() (job.Steering, error) {
	site, err := usageerr.Choice("--steer-site", f.SteerSite, "ffn", "attention")
	if !(math.Abs(f.SteerScale) <= math.MaxFloat32) {
		err = usageerr.Errorf("--steer-scale must be a finite number")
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
	format, err := usageerr.Choice("--as", c.As, "gguf", "raw")
	if c.Toward == "" || c.Away == "" || c.Output == "" {
		err = cmp.Or(err, usageerr.Errorf("give --toward, --away and -o"))
	}
	if err != nil {
		return err
	}
	result, err := steering.Build(in.ctx, steering.Options{
		Settings: in.settings, Model: c.model(), Toward: c.Toward, Away: c.Away, Raw: c.Raw,
		Output: c.Output, Removable: format == "raw",
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string {
		line := fmt.Sprintf("wrote %s, from %d and %d prompts", result.Output, result.Toward, result.Away)
		return report.Printable(line) + "\n"
	})
}
