package host

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/zenlm/zq/internal/decode"
)

// The limits of a request.
const (
	MaxChoices  = 128
	MaxLogprobs = 100
)

func (h *Host) plan(ctx context.Context, m *loaded, r decode.Request) (*decode.Plan, error) {
	if m.decoder == nil {
		const format = "%s embeds or ranks, and writes no text: use /v1/embeddings or /v1/rerank"
		return nil, Invalid("model", format, m.entry.name)
	}
	r.Recall = h.calls.find
	p, err := m.decoder.Plan(ctx, r, m.context)
	return p, m.promptFault(err)
}

// faultOf makes a Fault of an error that the decoder blames on the request, and leaves any other as it is.
func faultOf(err error) error {
	if wrong, ok := errors.AsType[*decode.RequestError](err); ok {
		return Invalid(wrong.Field, "%v", err)
	}
	return err
}

// promptFault is faultOf for the making of a prompt, which may be too long.
func (m *loaded) promptFault(err error) error {
	wrong, _ := errors.AsType[*decode.RequestError](err)
	if long, ok := errors.AsType[*decode.TooLongError](err); ok {
		return m.tooLong(wrong.Field, long.Count())
	}
	return faultOf(err)
}

// tooLong is the fault of a prompt with some count of tokens, in words that clients look for.
func (m *loaded) tooLong(param, count string) error {
	const format = "the prompt is too long: %s tokens, " +
		"and this model's maximum context length is %d tokens, with the answer"
	return &Fault{http.StatusBadRequest, "context_length_exceeded", param, fmt.Sprintf(format, count, m.context)}
}

// fits checks the tokens of a text to embed or rank.
func (m *loaded) fits(param string, tokens []int32) error {
	switch vocabulary := m.engine.Spec.Vocabulary; {
	case len(tokens) == 0:
		return Invalid(param, "the %s is empty: give some text", param)
	case len(tokens) > m.context:
		return m.tooLong(param, fmt.Sprint(len(tokens)))
	case slices.Min(tokens) < 0 || int(slices.Max(tokens)) >= vocabulary:
		return Invalid(param, "the %s has a token outside the vocabulary of %d", param, vocabulary)
	}
	return nil
}

// Tokenize returns the prompt of a request, or its first, even if that is longer than the model's context.
func (h *Host) Tokenize(ctx context.Context, r decode.Request) (tokens []int32, context int, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) (err error) {
		context = m.context
		tokens, _, err = h.prompt(ctx, m, r)
		return err
	})
	return tokens, context, err
}

// ApplyTemplate returns the prompt of a chat as text.
func (h *Host) ApplyTemplate(ctx context.Context, r decode.Request) (text string, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) (err error) {
		_, text, err = h.prompt(ctx, m, r)
		return err
	})
	return text, err
}

// prompt renders a prompt that the model will not be given, so that it need not fit the context.
func (h *Host) prompt(ctx context.Context, m *loaded, r decode.Request) (tokens []int32, text string, err error) {
	r.Recall = h.calls.find
	limit := max(m.context, maxCounted)
	switch {
	case m.decoder != nil:
		tokens, text, err = m.decoder.Render(ctx, r, limit)
	case len(r.Prompts) > 0:
		tokens, err = decode.Encode(m.language, r.Prompts[0], limit)
	default:
		err = Invalid("model", "%s holds no chats", m.entry.name)
	}
	return tokens, text, m.promptFault(err)
}
