package main

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/release"
)

//nolint:lll // a struct tag cannot be wrapped
type pushCommand struct {
	Folder     string `arg:"" name:"dir" help:"A folder that release has filled."`
	Repository string `arg:"" name:"owner/name" help:"The repository, which is made if need be. @BRANCH may follow."`
	Public     bool   `help:"Make the repository public. Without this it is private, and nothing goes to a public one."`
	Message    string `placeholder:"TEXT" help:"The commit's message."`
	Prune      bool   `help:"Remove the repository's GGUF files that are no part of this release."`
	DryRun     bool   `help:"Check the files and say which would go, and change nothing."`
}

func (c *pushCommand) Run(in *invocation) error {
	result, err := release.Push(in.ctx, release.PushOptions{
		Settings: in.settings, Folder: c.Folder, Repository: c.Repository, Message: c.Message,
		Public: c.Public, Prune: c.Prune, DryRun: c.DryRun,
	})
	if err != nil {
		return err
	}
	return in.report(result, func() string { return pushText(result) })
}

func pushText(r release.PushResult) string {
	var text strings.Builder
	line := func(state, name string) {
		text.WriteString(report.Printable(fmt.Sprintf("%-10s %s", state, name)) + "\n")
	}
	for _, file := range r.Files {
		switch {
		case !file.Changed:
			line("unchanged", file.Name)
		case r.DryRun:
			line("to send", file.Name)
		case file.Sent:
			line("sent", file.Name)
		default:
			line("was there", file.Name)
		}
	}
	removed, outcome, visibility := "removed", "commit "+r.Commit, "public"
	if r.DryRun {
		removed, outcome = "to remove", "nothing was changed"
	}
	if r.Private {
		visibility = "private"
	}
	for _, name := range r.Removed {
		line(removed, name)
	}
	line(visibility, r.URL+", "+outcome)
	return text.String()
}
