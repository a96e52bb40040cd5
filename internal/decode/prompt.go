package decode

import (
	"context"
	"errors"
	"slices"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
)

// Render returns the prompt of a request, or its first, and for a chat also its text. It may refuse one with more
// tokens than a limit.
func (d *Decoder) Render(ctx context.Context, r Request, limit int) (tokens []int32, text string, err error) {
	r.Prompts = r.Prompts[:min(1, len(r.Prompts))]
	p := &Plan{Request: r, decoder: d, context: limit}
	if err := p.see(ctx); err != nil {
		return nil, "", err
	}
	if err := p.tokenize(); err != nil {
		return nil, "", err
	}
	if p.chat != nil {
		text = p.chat.Text
	}
	return p.Tokens[0], text, nil
}

// see finds the soft tokens of the request's images.
func (p *Plan) see(ctx context.Context) (err error) {
	switch {
	case len(p.Images) == 0:
		return nil
	case len(p.Prompts) > 0:
		return invalid("prompt", "images need a chat template, and this prompt is continued as it is: send a chat")
	case p.Echo:
		return invalid("echo", "a prompt with images cannot be echoed or scored")
	}
	p.seen, err = p.decoder.See(ctx, p.Images)
	if err != nil && ctx.Err() == nil {
		return &RequestError{"messages", err}
	}
	return err
}

// tokenize sets the prompts' tokens, and for a chat its format.
func (p *Plan) tokenize() error {
	if len(p.Prompts) == 0 {
		return p.render()
	}
	for _, prompt := range p.Prompts {
		tokens, err := Encode(p.decoder.Language, prompt, p.context)
		if err != nil {
			return err
		}
		p.Tokens = append(p.Tokens, tokens)
	}
	return nil
}

func (p *Plan) render() (err error) {
	p.format, err = p.decoder.chat()
	if err != nil {
		return &RequestError{"messages", err}
	}
	variables := p.Variables
	if p.Effort != "" {
		// Of two variables with one name the later counts, which is the one that the client named.
		variables = append(pyjson.Object{{Key: "reasoning_effort", Value: p.Effort}}, variables...)
	}
	var images *chat.Images
	if p.seen != nil {
		images = &p.seen.Images
	}
	p.chat, err = p.format.Render(parse.Request{
		Messages: p.Messages, Prefill: p.Prefill, NoOpening: p.NoGenerationPrompt,
		Tools: p.Tools, MustCall: p.MustCall, NoCalls: p.NoCalls, OneCall: p.OneCall, Only: p.Only, Allowed: p.Allowed,
		Thinking: p.Thinking, RawReasoning: p.RawReasoning, Variables: variables, Now: p.Now, Recall: p.Recall,
		MaxTokens: p.context, Images: images,
	})
	switch {
	case errors.Is(err, parse.ErrToolChoice):
		return &RequestError{"tool_choice", err}
	case errors.Is(err, chat.ErrTooLong):
		return &RequestError{"messages", &TooLongError{Context: p.context}}
	case err != nil:
		return &RequestError{"messages", err}
	case !p.decoder.has(p.Before):
		return invalid("context", "the context has a token outside the vocabulary of %d", p.decoder.size)
	}
	tokens := p.chat.Tokens
	bos, added := p.decoder.Language.Tokenizer.BOS()
	if len(p.Before) > 0 && added && len(tokens) > 0 && tokens[0] == bos {
		tokens = tokens[1:]
	}
	p.Tokens = [][]int32{slices.Concat(p.Before, tokens)}
	return nil
}

// promptBuilder joins the parts of a prompt. It keeps its first error, and gives up once it is past its limit.
type promptBuilder struct {
	language *prompt.Language
	limit    int
	tokens   []int32
	err      error
}

func (b *promptBuilder) add(tokens ...int32) { b.tokens = append(b.tokens, tokens...) }

// text adds one. If it begins the prompt, it gets the model's BOS.
func (b *promptBuilder) text(text string, begins, parseSpecial bool) {
	if b.err != nil {
		return
	}
	l := b.language
	if len(b.tokens) > b.limit || l.Tokenizer.Exceeds(text, b.limit) {
		b.err = &RequestError{"prompt", &TooLongError{Context: b.limit}}
		return
	}
	encode := l.Tokenizer.Encode
	if begins {
		encode = l.Prompt
	}
	tokens, err := encode(text, parseSpecial)
	if err != nil {
		b.err = &RequestError{"prompt", err}
	}
	b.add(tokens...)
}

// Encode returns the tokens of a prompt. It may refuse one with more than a limit, to save the work.
func Encode(l *prompt.Language, p Prompt, limit int) ([]int32, error) {
	b := &promptBuilder{language: l, limit: limit}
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
