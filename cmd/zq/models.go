package main

import (
	"regexp"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/storage/hub"
)

// sourceFlag is for the commands that name a model on the hub.
//
//nolint:lll // a struct tag cannot be wrapped
type sourceFlag struct {
	Source string `default:"huggingface" help:"huggingface, or mlx, which puts mlx-community/ before a name without an owner."`
}

// ownerPattern matches an address, and an id with an owner. A revision or a tag may have a slash too.
var ownerPattern = regexp.MustCompile(`^[^@:]*(:\d*)?/`)

func (s sourceFlag) id(name string) (string, error) {
	from, err := usageerr.Choice("--source", s.Source, "huggingface", "mlx")
	if from == "mlx" && !ownerPattern.MatchString(name) {
		name = "mlx-community/" + name
	}
	return name, err
}

type pullCommand struct {
	modelFlags
	sourceFlag
}

type pullResult struct {
	Model string `json:"model"`
	Path  string `json:"path"`
}

func (c *pullCommand) Run(in *invocation) error {
	id, err := c.id(c.model())
	if err != nil {
		return err
	}
	path, err := source.Pull(in.ctx, id, source.Options{Settings: in.settings})
	if err != nil {
		return err
	}
	return in.report(pullResult{id, path}, func() string { return report.Printable(path) + "\n" })
}

type listCommand struct{}

func (*listCommand) Run(in *invocation) error {
	models, err := source.List(in.settings)
	if err != nil {
		return err
	}
	return in.report(models, func() string { return report.Models(models) })
}

type deleteCommand struct {
	modelFlags
	sourceFlag
}

type deleteResult struct {
	Model string `json:"model"`
	Bytes int64  `json:"freed_bytes"`
}

func (c *deleteCommand) Run(in *invocation) error {
	id, err := c.id(c.model())
	if err != nil {
		return err
	}
	if c.Argument == "" { // a default model, from a variable or a file, is not one to delete
		return usageerr.Errorf("give the model to delete as an argument")
	}
	freed, err := hub.Delete(in.ctx, id, in.settings.Hub)
	if err != nil {
		return err
	}
	return in.report(deleteResult{id, freed}, func() string { return report.Deleted(id, freed) })
}
