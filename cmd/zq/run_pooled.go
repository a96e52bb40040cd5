package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/prompt"
)

// summarize handles "zq run" for a model that embeds or ranks, and refuses its flags for any other model.
func (c *runCommand) summarize(in *invocation, m *engine.Model) error {
	switch ranks := m.Spec.Pooling == arch.Rank; {
	case ranks && (c.Prompt == nil || c.Document == nil):
		return usageerr.Errorf("%s ranks documents: give the query as -p, and each as --document", m.Source.Name)
	case !ranks && c.Document != nil:
		return usageerr.Errorf("%s is not a ranking model, so it has no use for --document: leave that out",
			m.Source.Name)
	case m.Spec.Pooling == arch.NoPooling:
		return usageerr.Errorf("%s neither embeds nor ranks, so it has no use for --truncate: leave that out",
			m.Source.Name)
	}
	options := reply.SummaryOptions{Context: c.Ctx, Truncate: c.Truncate, Progress: in.settings.Progress}
	s, err := reply.NewSummarizer(in.ctx, m, options)
	if err != nil {
		return err
	}
	err = c.summarizeInputs(in, s)
	if _, tooLong := errors.AsType[*prompt.TooLongError](err); tooLong {
		return fmt.Errorf("%w: shorten or split it, or pass --truncate", err)
	}
	return err
}

func (c *runCommand) summarizeInputs(in *invocation, s *reply.Summarizer) error {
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

// eachLine passes over blank lines, and names the line at which use fails.
func (in *invocation) eachLine(use func(string) error) error {
	next := in.lines()
	for number := 1; ; number++ {
		line, err := next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if strings.TrimSpace(line) == "" {
			continue
		}
		if err := use(line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
}
