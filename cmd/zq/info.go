package main

import (
	"github.com/zenlm/zq/internal/deltafile"
	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/usage"
)

type infoCommand struct {
	modelFlags
	Other   string `arg:"" optional:"" help:"A second model, to show how the two differ."`
	Tensors bool   `help:"List every tensor."`
	Devices bool   `help:"List the processor and the GPUs, in place of a model."`
}

// Validate is called by kong.
func (c *infoCommand) Validate() error {
	if c.Devices && c.Argument == "" {
		return nil
	}
	return c.modelFlags.Validate()
}

func (c *infoCommand) Run(in *invocation) error {
	if c.Devices {
		if c.Argument != "" {
			return usage.Errorf("--devices takes no model: leave out one of them")
		}
		found := describe.Devices(in.settings)
		return in.report(found, func() string { return reports.Devices(found) })
	}
	if c.Other != "" {
		difference, err := describe.Compare(in.ctx, c.model(), c.Other, source.Options{Settings: in.settings, HeadersOnly: true})
		if err != nil {
			return err
		}
		return in.report(difference, func() string { return reports.Difference(difference) })
	}
	if deltafile.IsPath(c.model()) {
		return in.describeDelta(c.model())
	}
	return in.withHeaders(c.model(), func(src *source.Model) error {
		summary := describe.Of(src)
		summary.Chat = describe.ChatOf(src.Meta)
		return in.report(summary, func() string { return reports.Info(summary, c.Tensors) })
	})
}

// withHeaders opens a model without downloading its weights.
func (in *invocation) withHeaders(ref string, use func(*source.Model) error) error {
	src, err := source.Open(in.ctx, ref, source.Options{Settings: in.settings, HeadersOnly: true})
	if err != nil {
		return err
	}
	defer func() { _ = src.Close() }() // it was only read
	return use(src)
}
