package main

import (
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/storage/deltafile"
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
			return usageerr.Errorf("--devices takes no model: leave out one of them")
		}
		found := inspect.Devices(in.settings)
		return in.report(found, func() string { return report.Devices(found) })
	}
	if c.Other != "" {
		options := source.Options{Settings: in.settings, HeadersOnly: true}
		difference, err := inspect.Compare(in.ctx, c.model(), c.Other, options)
		if err != nil {
			return err
		}
		return in.report(difference, func() string { return report.Difference(difference) })
	}
	if deltafile.IsPath(c.model()) {
		return in.describeDelta(c.model())
	}
	return in.withHeaders(c.model(), func(src *source.Model) error {
		summary := inspect.Of(src)
		summary.Chat = inspect.ChatOf(src.Meta)
		return in.report(summary, func() string { return report.Info(summary, c.Tensors) })
	})
}

// withHeaders opens a model without downloading its weights.
func (in *invocation) withHeaders(ref string, use func(*source.Model) error) error {
	src, err := source.Open(in.ctx, ref, source.Options{Settings: in.settings, HeadersOnly: true, AsStored: true})
	if err != nil {
		return err
	}
	defer func() { _ = src.Close() }() // it was only read
	return use(src)
}
