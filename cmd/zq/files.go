package main

import (
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/modelfile/edit"
	"github.com/zenlm/zq/internal/modelfile/rekey"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/report"
)

type splitFlag struct {
	SplitMaxSize byteCount `placeholder:"BYTES" help:"Write shards of at most this size, such as 45G."`
}

//nolint:lll // a struct tag cannot be wrapped
type splitCommand struct {
	modelFlags
	splitFlag
	keyFlags
	Output          string `short:"o" placeholder:"FILE" help:"Name that the shards' numbers are added to (default: the model's, in the current folder)."`
	SplitMaxTensors int    `placeholder:"N" help:"Write shards of at most this many tensors."`
}

func (c *splitCommand) Run(in *invocation) error {
	if c.SplitMaxTensors < 0 || c.SplitMaxTensors == 0 && c.SplitMaxSize == 0 {
		return usageerr.Errorf("give a shard's limit: --split-max-size, or a --split-max-tensors above 0")
	}
	return in.rewrite(edit.Options{
		Model: c.model(), Output: c.Output, Edits: rekey.Edits{Keys: c.keys()},
		Split: write.Split{MaxBytes: int64(c.SplitMaxSize), MaxTensors: c.SplitMaxTensors, Numbered: true},
	})
}

//nolint:lll // a struct tag cannot be wrapped
type mergeCommand struct {
	modelFlags
	keyFlags
	Output string `short:"o" placeholder:"FILE" help:"File to write (default: the shards' name without its numbers, in the current folder)."`
}

func (c *mergeCommand) Run(in *invocation) error {
	return in.rewrite(edit.Options{Model: c.model(), Output: c.Output, Edits: rekey.Edits{Keys: c.keys()}})
}

type editCommand struct {
	modelFlags
	splitFlag
	keyFlags
	Output       string   `short:"o" placeholder:"FILE" help:"File to write."`
	InPlace      bool     `help:"Replace the model, in one step."`
	Delete       []string `sep:"none" placeholder:"KEY" help:"Remove a key. May be repeated."`
	ChatTemplate string   `placeholder:"FILE" help:"Take the chat template from a file."`
}

func (c *editCommand) Run(in *invocation) error {
	edits := rekey.Edits{Keys: c.keys(), Delete: c.Delete, Template: c.ChatTemplate}
	switch {
	case edits.None():
		return usageerr.Errorf("there is nothing to change: give --set, --metadata, --delete or --chat-template")
	case c.InPlace == (c.Output != "") || c.InPlace && c.SplitMaxSize != 0:
		return usageerr.Errorf("give either -o, with any --split-max-size, or --in-place")
	}
	return in.rewrite(edit.Options{
		Model: c.model(), Output: c.Output, InPlace: c.InPlace, Split: write.Split{MaxBytes: int64(c.SplitMaxSize)},
		Edits: edits,
	})
}

func (in *invocation) rewrite(o edit.Options) error {
	o.Settings = in.settings
	written, err := edit.Run(in.ctx, o)
	if err != nil {
		return err
	}
	return in.report(written, func() string { return report.Written(written) })
}
