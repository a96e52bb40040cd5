package host

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/pyjson"
)

// maxCounted limits the tokens of a text that is only counted or listed, unless the model's context is longer.
const maxCounted = 1 << 20

// Prompt is what to continue: Tokens or Parts if one of them is not nil, and otherwise Text.
type Prompt struct {
	Text   string
	Tokens []int32
	// Parts are joined. Each has Text or Tokens, and there is a BOS only if the first is text.
	Parts []Prompt
	// Infill, if not nil, asks for the middle of a file, which begins with Text.
	Infill *Infill
	// NoBOS leaves out the token that begins the model's prompts.
	NoBOS bool
}

// tooLong is the fault of a prompt with some count of tokens, in words that clients look for.
func (m *loaded) tooLong(param, count string) error {
	const format = "the prompt is too long: %s tokens, and this model's maximum context length is %d tokens, with the answer"
	return &Fault{http.StatusBadRequest, "context_length_exceeded", param, fmt.Sprintf(format, count, m.context)}
}

// fits checks a client's tokens, which must leave some room.
func (m *loaded) fits(param string, tokens []int32, room int) error {
	switch {
	case len(tokens) == 0:
		return Invalid(param, "the %s is empty: give some text", param)
	case len(tokens)+room > m.context:
		return m.tooLong(param, fmt.Sprint(len(tokens)))
	}
	return m.knows(param, tokens)
}

func (m *loaded) knows(param string, tokens []int32) error {
	vocabulary := m.engine.Spec.Vocabulary
	if len(tokens) > 0 && (slices.Min(tokens) < 0 || int(slices.Max(tokens)) >= vocabulary) {
		return Invalid(param, "the %s has a token outside the vocabulary of %d", param, vocabulary)
	}
	return nil
}

// tokenize sets the prompts of a plan, each of which fits the context.
func (h *Host) tokenize(m *loaded, p *plan) error {
	room := 1
	if p.PromptOnly {
		room = 0
	}
	if p.Prompts == nil {
		var err error
		p.chat, err = h.render(m, p.Request, m.context)
		if err != nil {
			return err
		}
		p.prompts = [][]int32{p.chat.Tokens}
		return m.fits("messages", p.chat.Tokens, room)
	}
	for _, prompt := range p.Prompts {
		tokens, err := m.tokensOf(prompt, m.context)
		if err != nil {
			return err
		}
		if err := m.fits("prompt", tokens, room); err != nil {
			return err
		}
		p.prompts = append(p.prompts, tokens)
	}
	return nil
}

// promptBuilder joins the parts of a prompt. It keeps its first error, and gives up once it is past its limit.
type promptBuilder struct {
	model  *loaded
	limit  int
	tokens []int32
	err    error
}

func (b *promptBuilder) add(tokens ...int32) { b.tokens = append(b.tokens, tokens...) }

// text adds one. If it begins the prompt, it gets the model's BOS.
func (b *promptBuilder) text(text string, begins, parseSpecial bool) {
	if b.err != nil {
		return
	}
	l := b.model.language
	if len(b.tokens) > b.limit || l.Tokenizer.Exceeds(text, b.limit) {
		b.err = b.model.tooLong("prompt", fmt.Sprint("over ", b.limit))
		return
	}
	encode := l.Tokenizer.Encode
	if begins {
		encode = l.Prompt
	}
	tokens, err := encode(text, parseSpecial)
	if err != nil {
		b.err = Invalid("prompt", "%v", err)
	}
	b.add(tokens...)
}

// tokensOf may refuse a prompt with more tokens than a limit, to save the work.
func (m *loaded) tokensOf(p Prompt, limit int) ([]int32, error) {
	b := &promptBuilder{model: m, limit: limit}
	switch {
	case p.Tokens != nil:
		return p.Tokens, nil
	case p.Infill != nil:
		b.infill(p)
	case p.Parts == nil:
		b.text(p.Text, !p.NoBOS, true)
	}
	for i, part := range p.Parts {
		if part.Tokens != nil {
			b.add(part.Tokens...)
		} else {
			b.text(part.Text, i == 0 && !p.NoBOS, true)
		}
	}
	return b.tokens, b.err
}

// render is tokensOf for a chat.
func (h *Host) render(m *loaded, r Request, limit int) (*answer.Prompt, error) {
	variables := r.Variables
	if r.Effort != "" {
		variables = slices.Concat(pyjson.Object{{Key: "reasoning_effort", Value: r.Effort}}, variables)
	}
	prompt, err := m.format.Render(answer.Request{
		Messages: r.Messages, Tools: r.Tools, MustCall: r.MustCall, NoCalls: r.NoCalls, OneCall: r.OneCall, Only: r.Only,
		Allowed: r.Allowed, Prefill: r.Prefill, NoOpening: r.NoGenerationPrompt, RawReasoning: r.RawReasoning,
		Thinking: r.Thinking, Variables: variables, Recall: h.calls.find, MaxTokens: limit,
	})
	switch {
	case errors.Is(err, answer.ErrToolChoice):
		return nil, Invalid("tool_choice", "%v", err)
	case errors.Is(err, chat.ErrTooLong):
		return nil, m.tooLong("messages", fmt.Sprint("over ", limit))
	case err != nil:
		return nil, Invalid("messages", "%v", err)
	}
	if len(r.Before) > 0 {
		prompt.Tokens = slices.Concat(r.Before, m.withoutBOS(prompt.Tokens))
	}
	return prompt, m.knows("context", r.Before)
}

func (m *loaded) withoutBOS(tokens []int32) []int32 {
	bos, added := m.language.Tokenizer.BOS()
	if added && len(tokens) > 0 && tokens[0] == bos {
		return tokens[1:]
	}
	return tokens
}

// Tokenize returns the prompt of a request, or its first, even if that is longer than the context.
func (h *Host) Tokenize(ctx context.Context, r Request) (tokens []int32, context int, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) (err error) {
		context = m.context
		if r.Prompts != nil {
			tokens, err = m.tokensOf(r.Prompts[0], max(context, maxCounted))
			return err
		}
		prompt, err := h.renderUnused(m, r)
		if err == nil {
			tokens = prompt.Tokens
		}
		return err
	})
	return tokens, context, err
}

// ApplyTemplate returns the prompt of a chat as text.
func (h *Host) ApplyTemplate(ctx context.Context, r Request) (text string, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) error {
		prompt, err := h.renderUnused(m, r)
		if err == nil {
			text = prompt.Text
		}
		return err
	})
	return text, err
}

// renderUnused renders a chat that the model will not be given, so that it need not fit the context.
func (h *Host) renderUnused(m *loaded, r Request) (*answer.Prompt, error) {
	if m.template == nil {
		return nil, Invalid("model", "%s holds no chats", m.entry.name)
	}
	return h.render(m, r, max(m.context, maxCounted))
}
