package main

import (
	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/usage"
)

type benchCommand struct {
	modelFlags
	Prompts     []int    `name:"n-prompt" short:"p" default:"512" help:"Prompt lengths; 0 skips the test."`
	Decodes     []int    `name:"n-gen" short:"n" default:"128" help:"Numbers of tokens to generate; 0 skips the test."`
	Depths      []int    `name:"n-depth" short:"d" default:"0" help:"Numbers of tokens already in the context."`
	Repetitions int      `short:"r" default:"5" help:"Repetitions of each test."`
	Peer        string   `placeholder:"PATH" help:"A llama-bench program to take turns with."`
	PeerArg     []string `sep:"none" allow:"flags" placeholder:"ARG" help:"One more argument for the peer. May be repeated."`
}

func (c *benchCommand) Run(in *invocation) error {
	if c.Repetitions == 0 { // to bench.Run it would mean the default
		return usage.Errorf("-r is 0, but a test needs at least 1 repetition")
	}
	result, err := bench.Run(in.ctx, bench.Options{
		Settings: in.settings, Model: c.model(), Prompts: c.Prompts, Decodes: c.Decodes, Depths: c.Depths,
		Repetitions: c.Repetitions, Peer: c.Peer, PeerArguments: c.PeerArg,
	})
	if err != nil {
		return err
	}
	return in.report(result.Rows, func() string { return reports.Bench(result) })
}
