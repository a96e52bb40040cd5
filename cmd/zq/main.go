// Command zq converts, calibrates, quantizes, evaluates, runs and serves language models.
// It is the only package that prints, reads the environment or exits.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/job"
)

// Exit codes.
const (
	exitError = 1
	exitUsage = 2
	exitGate  = 3
)

//nolint:lll // a struct tag cannot be wrapped
type commandLine struct {
	globalFlags `embed:"" group:"Flags of every command:"`

	Convert    convertCommand    `cmd:"" help:"Write a model as a GGUF file in floats or Q8_0."`
	Imatrix    imatrixCommand    `cmd:"" help:"Compute an importance matrix, or merge several."`
	Quantize   quantizeCommand   `cmd:"" help:"Calibrate, quantize, and check the result against the original."`
	Eval       evalCommand       `cmd:"" help:"Measure perplexity, and KL divergence from a base."`
	Release    releaseCommand    `cmd:"" help:"Make, prove and describe a ladder of files, in a folder that is ready to upload."`
	Push       pushCommand       `cmd:"" help:"Upload a release to the hub in one commit, privately unless --public is given."`
	Delta      deltaCommand      `cmd:"" help:"Store a fine-tune as its difference from a base, or write it out again."`
	Run        runCommand        `cmd:"" help:"Answer one prompt, or chat."`
	Bench      benchCommand      `cmd:"" help:"Measure prompt and decode speed, or gate on it. \"bench kernels\" measures the matrix products, and \"bench serve URL\" a server."`
	Serve      serveCommand      `cmd:"" help:"Answer OpenAI's, Anthropic's and Ollama's clients."`
	MCP        mcpCommand        `cmd:"" name:"mcp" help:"Offer models as MCP tools on standard input and output."`
	Cache      cacheCommand      `cmd:"" help:"List, verify or prune a server's KV cache on disk."`
	Steer      steerCommand      `cmd:"" help:"Build directions to steer a model by."`
	Info       infoCommand       `cmd:"" help:"Describe a model from its headers, or how two differ."`
	Tokenize   tokenizeCommand   `cmd:"" help:"Print the token ids of standard input."`
	Split      splitCommand      `cmd:"" help:"Cut a GGUF into shards."`
	Merge      mergeCommand      `cmd:"" help:"Join the shards of a GGUF."`
	Edit       editCommand       `cmd:"" help:"Change a GGUF's keys or chat template."`
	Pull       pullCommand       `cmd:"" help:"Download a model: OWNER/NAME[:TYPE][@REVISION]."`
	List       listCommand       `cmd:"" help:"List the models on disk, with their sizes."`
	Delete     deleteCommand     `cmd:"" help:"Remove a downloaded model, or one of its types or revisions."`
	Completion completionCommand `cmd:"" help:"Print the completion script for bash, zsh or fish."`
	Version    versionCommand    `cmd:"" help:"Print the version, as --version does."`
}

// process is the program's link to the outside, which tests replace.
type process struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	getenv         func(string) string
	executable     string // this program, or "" if that is not known
}

// invocation is what a command runs with.
type invocation struct {
	process
	ctx      context.Context
	settings job.Settings
	display  *display
	json     bool
	threads  []int // all that were given
}

// gateError says that a command worked, and that what it measured is not good enough.
type gateError struct{ error }

func main() {
	executable, _ := os.Executable() // only bench wants it, and can do without
	os.Exit(process{os.Stdin, os.Stdout, os.Stderr, os.Getenv, executable}.main(withSignals(), os.Args[1:]))
}

func (p process) main(ctx context.Context, arguments []string) int {
	err := p.execute(ctx, arguments)
	if err == nil {
		return 0
	}
	message := err.Error()
	if errors.Is(err, context.Canceled) {
		message = strings.Replace(message, context.Canceled.Error(), "interrupted", 1)
	}
	_, _ = fmt.Fprintf(p.stderr, "zq: %s\n", report.PrintableLines(message))
	switch {
	case usageerr.Is(err):
		return exitUsage
	case errors.As(err, &gateError{}), errors.Is(err, damage.Err):
		return exitGate
	}
	return exitError
}

func (p process) parser(line *commandLine, settings *resolver, exit func(int)) (*kong.Kong, error) {
	return kong.New(line, append(valueRules(), kong.Name("zq"), kong.Writers(p.stdout, p.stderr), kong.Exit(exit),
		kong.Description("zq takes a language model from checkpoint to a proven GGUF file. "+
			"A model is a GGUF file, a checkpoint folder or a hub id. \"zq help COMMAND\" describes a command."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}), kong.Resolvers(settings))...)
}

func (p process) execute(ctx context.Context, arguments []string) error {
	var line commandLine
	settings := &resolver{getenv: p.getenv}
	helped := false
	parser, err := p.parser(&line, settings, func(int) { helped = true })
	if err != nil {
		return err
	}
	arguments, err = respell(parser.Model.Node, arguments)
	if err != nil {
		return err
	}
	parsed, err := parser.Parse(arguments)
	if helped {
		return nil
	}
	if settings.err != nil {
		return usageerr.Mark(settings.err)
	}
	if err != nil {
		help := "zq --help"
		failure, ok := errors.AsType[*kong.ParseError](err)
		if ok && failure.Context != nil && failure.Context.Selected() != nil {
			help = "zq " + failure.Context.Selected().Name + " --help"
		}
		return usageerr.Errorf("%w (see %q)", err, help)
	}
	in := &invocation{
		process: p, ctx: ctx, json: line.JSON, threads: line.Threads.list, display: p.newDisplay(line.Quiet),
	}
	defer in.display.finish()
	in.settings, err = line.apply(p.getenv)
	if err != nil {
		return err
	}
	if len(in.threads) > 1 && parsed.Selected().Name != "bench" {
		return usageerr.Errorf("--threads has %d numbers, but only bench takes a list: give one", len(in.threads))
	}
	in.settings.Progress = in.display.show
	in.ctx, err = outputs.Declare(ctx, []string{settings.path})
	if err != nil {
		return err
	}
	return parsed.Run(in)
}

// report prints a result to standard output: as JSON if asked, and else as text.
func (in *invocation) report(result any, text func() string) error {
	in.display.finish()
	if !in.json {
		_, err := io.WriteString(in.stdout, text())
		return err
	}
	line, err := report.JSON(result)
	if err == nil {
		_, err = io.WriteString(in.stdout, line)
	}
	return err
}
