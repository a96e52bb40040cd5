package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/report"
)

//nolint:lll // a struct tag cannot be wrapped
type imatrixCommand struct {
	Arguments     []string `arg:"" optional:"" name:"model" help:"GGUF file, checkpoint folder or hub id; with --merge, the files to merge."`
	Model         string   `short:"m" placeholder:"MODEL" help:"The model, in place of the argument."`
	Merge         bool     `help:"Add up the importance matrix files given as arguments."`
	File          string   `short:"f" placeholder:"TEXT" help:"File or folder of text, JSON, CSV or Parquet (default: the built-in calibration text)."`
	Output        string   `short:"o" placeholder:"FILE" help:"File to write."`
	Ctx           int      `short:"c" placeholder:"N" help:"Tokens in a chunk (default: 512)."`
	Chunks        int      `placeholder:"N" help:"Read at most this many chunks (default: all)."`
	Format        string   `placeholder:"gguf|dat" help:"File format (default: dat for a name that ends in .dat, else gguf)."`
	Shard         string   `placeholder:"I/N" help:"Take only the I-th of N runs of chunks, counted from 1."`
	NoSpecial     bool     `help:"Treat the spellings of control tokens as plain text."`
	NoTokens      bool     `help:"Do not store the calibration tokens in the file."`
	ExpectKernels string   `placeholder:"NAME" help:"Refuse to run on other kernels than these, as a release's manifest names them."`
}

func (c *imatrixCommand) Run(in *invocation) error {
	o := imatrix.Options{
		Settings: in.settings, Model: c.Model, Text: c.File, Context: c.Ctx, Chunks: c.Chunks,
		Output: c.Output, Format: c.Format, NoTokens: c.NoTokens, NoSpecial: c.NoSpecial,
	}
	err := c.checkKernels(in)
	switch {
	case err != nil:
	case c.Merge && len(c.Arguments) == 0:
		err = usageerr.Errorf("--merge has no files: name them as arguments")
	case c.Merge:
		o.Merge = c.Arguments
	case len(c.Arguments) > 1:
		err = usageerr.Errorf("there are %d arguments: give one model, or --merge to add up importance matrix files",
			len(c.Arguments))
	default:
		o.Model, err = modelFlags{strings.Join(c.Arguments, ""), c.Model}.one()
	}
	if err == nil && c.Shard != "" {
		o.Shard, o.Shards, err = parseShard(c.Shard)
	}
	if err != nil {
		return err
	}
	result, err := imatrix.Run(in.ctx, o)
	if err != nil {
		return err
	}
	return in.report(result, func() string { return report.Imatrix(result) })
}

func (c *imatrixCommand) checkKernels(in *invocation) error {
	if c.ExpectKernels == "" {
		return nil
	}
	_, kernels, err := engine.Kernels(in.settings)
	if err == nil && !strings.EqualFold(c.ExpectKernels, kernels) {
		err = fmt.Errorf("this machine's kernels are %s, and those expected %s, so its sums would differ: "+
			"use another machine, --kernels or --device", kernels, c.ExpectKernels)
	}
	return err
}

func parseShard(text string) (shard, shards int, err error) {
	first, second, _ := strings.Cut(text, "/")
	shard, firstErr := strconv.Atoi(first)
	shards, secondErr := strconv.Atoi(second)
	if firstErr != nil || secondErr != nil || shards < 1 {
		return 0, 0, usageerr.Errorf("--shard %q is not of the form I/N, such as 1/4", text)
	}
	return shard, shards, nil
}
