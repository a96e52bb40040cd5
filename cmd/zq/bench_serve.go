package main

import (
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/measure/loadtest"
	"github.com/zenlm/zq/internal/report"
)

type loadFlags struct {
	URL     string `arg:"" optional:"" name:"url" help:"For \"bench serve\": the server."`
	Clients []int  `default:"1,8" help:"Numbers of clients for \"bench serve\", each of which sends -r requests."`
	APIKey  string `name:"api-key" placeholder:"KEY" help:"The server's key."`
}

func (c *benchCommand) runLoad(in *invocation, format string) error {
	if c.Argument != "serve" {
		return usageerr.Errorf(`bench takes one model, and %q is a second: for a server, write "bench serve URL"`,
			c.URL)
	}
	oneLoad := len(c.Prompts) == 1 && len(c.Decodes) == 1 && len(c.Clients) > 0
	if c.hasModelOnlyFlags() || c.Report != "" || !oneLoad || format != "table" && format != "json" {
		return usageerr.Errorf(`"bench serve" takes only --clients, -r, --model, --api-key, --json, and one -p and -n`)
	}
	rows, err := loadtest.Run(in.ctx, loadtest.Options{
		URL: c.URL, Key: c.APIKey, Model: c.Flag, Clients: c.Clients, Requests: c.Repetitions,
		PromptWords: c.Prompts[0], OutputTokens: c.Decodes[0], Progress: in.settings.Progress,
	})
	if err != nil {
		return err
	}
	return in.report(rows, func() string { return report.Load(rows) })
}
