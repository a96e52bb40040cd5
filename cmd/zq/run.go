package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/steering"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/text/corpus"
)

//nolint:lll // a struct tag cannot be wrapped
type runCommand struct {
	modelFlags
	attentionFlags
	steerFlags
	Prompt        *string  `short:"p" allow:"empty" placeholder:"TEXT" help:"Answer this and exit; - reads it from standard input. Without it, this is a chat, in which each line of a pipe is a turn."`
	Image         []string `sep:"none" placeholder:"FILE" help:"Show the model a PNG, JPEG or WebP image before the first prompt. May be repeated."`
	Document      []string `sep:"none" allow:"empty" placeholder:"TEXT" help:"For a ranking model: a text to score against the prompt. May be repeated."`
	Truncate      bool     `help:"For a model that embeds or ranks: cut an input that is longer than it reads."`
	System        string   `allow:"empty" placeholder:"TEXT" help:"System prompt."`
	Raw           bool     `help:"Continue the text as it is, without the chat template."`
	RawReasoning  bool     `help:"Leave reasoning in the answer, with its markers, in place of showing it on standard error."`
	Draft         string   `placeholder:"mtp|FILE" help:"Guess tokens with an MTP head: the model's, or a file's."`
	DraftTokens   int      `default:"4" help:"Tokens guessed at a time."`
	MaxTokens     int      `short:"n" placeholder:"N" help:"Most tokens in a reply (default: until the context is full)."`
	Ctx           int      `short:"c" placeholder:"N" help:"Most tokens in the conversation (default: what the model was trained on)."`
	Temperature   *float64 `placeholder:"X" help:"0 always takes the likeliest token (default: the model's, or 0.8). Also --temp."`
	TopK          *int     `placeholder:"N" help:"Keep this many of the likeliest tokens; 0 keeps all (default: the model's, or 40)."`
	TopP          *float64 `placeholder:"X" help:"Keep the likeliest tokens that hold this share of the probability (default: the model's, or 0.95)."`
	MinP          *float64 `placeholder:"X" help:"Keep tokens at least this fraction as likely as the likeliest (default: the model's, or 0.05)."`
	RepeatPenalty *float64 `placeholder:"X" help:"Above 1, recent tokens become less likely (default: the model's, or 1)."`
	RepeatLastN   *int     `placeholder:"N" help:"How far back the penalty looks; -1 is the whole context (default: the model's, or 64)."`
	Seed          *uint64  `placeholder:"N" help:"Makes sampling repeatable (default: random)."`
}

func (c *runCommand) sampling() (sample.Settings, error) {
	s := sample.Settings{
		Temperature: c.Temperature, TopK: c.TopK, TopP: c.TopP, MinP: c.MinP,
		RepeatPenalty: c.RepeatPenalty, RepeatLastN: c.RepeatLastN,
	}
	if c.Seed != nil {
		s.Seed = new(int64(*c.Seed))
	}
	if wrong, ok := errors.AsType[*sample.SettingError](s.Check()); ok {
		return s, errors.New(wrong.ForFlag())
	}
	return s, nil
}

// draftFile returns "" for the model's own head.
func (c *runCommand) draftFile() string {
	if strings.EqualFold(c.Draft, "mtp") {
		return ""
	}
	return c.Draft
}

// draftTokens returns 0 without --draft.
func (c *runCommand) draftTokens() (int, error) {
	switch {
	case c.Draft == "":
		return 0, nil
	case c.draftFile() != "" && !source.IsDraftFile(c.Draft):
		return 0, usageerr.Errorf("--draft takes only mtp here, or the file of an MTP head: " +
			"for a second model, use zq serve --draft")
	case c.DraftTokens < 1:
		return 0, usageerr.Errorf("--draft-tokens must be at least 1")
	}
	return c.DraftTokens, nil
}

func (c *runCommand) Run(in *invocation) error {
	sampling, err := c.sampling()
	cache, cacheErr := engine.ParseCacheType(c.KVType)
	steered, steerErr := c.steering()
	err = cmp.Or(usageerr.Mark(err), cacheErr, steerErr,
		usageerr.NotNegative("--max-tokens", c.MaxTokens), usageerr.NotNegative("--ctx", c.Ctx))
	if err != nil {
		return err
	}
	if c.Raw && c.System != "" {
		return usageerr.Errorf("--raw uses no chat template, so it has no place for --system: " +
			"put that text in the prompt")
	}
	draftTokens, err := c.draftTokens()
	if err != nil {
		return err
	}
	m, err := engine.Open(in.ctx, c.model(), in.settings)
	if err != nil {
		return err
	}
	defer m.Close()
	if err := steering.Apply(m, steered); err != nil {
		return err
	}
	m.UseCache(cache)
	if m.HeadName() == "" || c.Document != nil || c.Truncate {
		if c.Image != nil {
			return usageerr.Errorf("--image is for a model that answers, and not for embedding or ranking")
		}
		return c.summarize(in, m)
	}
	conversation, err := reply.Start(in.ctx, m, reply.Options{
		Sampling: sampling, Raw: c.Raw, RawReasoning: c.RawReasoning, System: c.System,
		MaxTokens: c.MaxTokens, Context: c.Ctx, DraftTokens: draftTokens, DraftFile: c.draftFile(),
		Progress: in.settings.Progress,
	})
	if err != nil {
		return err
	}
	for _, path := range c.Image {
		if err := conversation.Attach(in.ctx, path); err != nil {
			return fmt.Errorf("--image: %w", err)
		}
	}
	in.display.finish()
	if c.Prompt == nil {
		return in.chat(conversation)
	}
	prompt, err := in.prompt(*c.Prompt)
	if err != nil {
		return err
	}
	return in.answer(in.ctx, conversation, prompt)
}

func (in *invocation) prompt(given string) (string, error) {
	if given != "-" {
		return given, nil
	}
	text, err := in.readAll(corpus.Clean)
	return strings.TrimSuffix(text, "\n"), err // that ends the line, and would change the answer
}

func (in *invocation) answer(ctx context.Context, conversation *reply.Conversation, text string) error {
	answer, reasoning := textOutput{out: in.stdout}, textOutput{out: in.stderr}
	result, err := conversation.Say(ctx, text, func(piece reply.Piece) error {
		switch {
		case in.json:
		case piece.Text != "":
			reasoning.endLine()
			return answer.write(piece.Text)
		case !in.display.quiet:
			_ = reasoning.write(piece.Reasoning) // like progress, it is not worth failing for
		}
		return nil
	})
	reasoning.endLine()
	if err != nil {
		answer.endLine()
		return err
	}
	err = in.report(result, func() string { return "\n" })
	if isTerminal(in.stderr) && !in.display.quiet {
		_, _ = fmt.Fprintln(in.stderr, speedOf(result))
	}
	if used := result.PromptTokens + len(result.Tokens); used == conversation.Context {
		in.settings.Progress.Warnf("the reply was cut short, since the context of %d tokens is full: "+
			"raise --ctx or start afresh", used)
	}
	return err
}

// speedOf counts from the first token, which comes with the prompt.
func speedOf(r reply.Reply) string {
	text := fmt.Sprintf("%d tokens", r.Usage.Output)
	if r.Usage.Output == 1 {
		text = "1 token"
	}
	if r.FinishReason == "interrupted" {
		text = "stopped after " + text
	}
	if r.Usage.Output > 1 && r.Usage.OutputTime > 0 {
		text += fmt.Sprintf(", %.1f tokens a second, the first after %.2f s",
			float64(r.Usage.Output-1)/r.Usage.OutputTime.Seconds(), r.Usage.PromptTime.Seconds())
	}
	return "[" + text + "]"
}

// textOutput writes a model's text, which must not be able to control a terminal.
type textOutput struct {
	out   io.Writer
	begun bool
}

func (t *textOutput) write(piece string) error {
	if isTerminal(t.out) {
		piece = report.PrintableLines(piece)
	}
	t.begun = t.begun || piece != ""
	_, err := io.WriteString(t.out, piece)
	return err
}

// endLine lets what follows start a line.
func (t *textOutput) endLine() {
	if t.begun {
		_, _ = io.WriteString(t.out, "\n")
	}
	t.begun = false
}
