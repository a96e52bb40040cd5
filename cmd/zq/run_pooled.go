package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/reply"
	"github.com/zenlm/zq/internal/usage"
)

// summarize is run for a model that embeds or ranks.
func (c *runCommand) summarize(in *invocation, m *engine.Model) error {
	switch ranks := m.Spec.Pooling == model.Rank; {
	case ranks && (c.Prompt == nil || c.Document == nil):
		return usage.Errorf("%s ranks documents: give the query as -p, and each as --document", m.Source.Name)
	case !ranks && c.Document != nil:
		return usage.Errorf("%s is not a ranking model, so it has no use for --document: leave that out", m.Source.Name)
	}
	s, err := reply.NewSummarizer(in.ctx, m, c.Ctx, in.settings.Progress)
	if err != nil {
		return err
	}
	embed := func(text string) error {
		result, err := s.Embed(in.ctx, text)
		if err != nil {
			return err
		}
		return in.report(result, func() string { return strings.Trim(fmt.Sprint(result.Embedding), "[]") + "\n" })
	}
	if c.Prompt == nil {
		return in.eachLine(embed)
	}
	prompt, err := in.prompt(*c.Prompt)
	if err != nil {
		return err
	}
	if c.Document == nil {
		return embed(prompt)
	}
	result, err := s.Rank(in.ctx, prompt, c.Document)
	if err != nil {
		return err
	}
	return in.report(result, func() string {
		return strings.ReplaceAll(strings.Trim(fmt.Sprint(result.Scores), "[]"), " ", "\n") + "\n"
	})
}

// eachLine passes over blank ones.
func (in *invocation) eachLine(use func(string) error) error {
	for next := in.lines(); ; {
		line, err := next()
		if err == nil && strings.TrimSpace(line) != "" {
			err = use(line)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
