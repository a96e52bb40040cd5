package decode

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine/vision"
)

// Plan is a request that has been checked, in one model's terms. It is safe for concurrent use.
type Plan struct {
	Request
	// Tokens has those of each prompt.
	Tokens [][]int32

	decoder    *Decoder
	context    int
	vocabulary *vocabulary
	chain      *sample.Chain
	// start, if not nil, is where the answers begin in their grammar.
	start *grammar.Matcher
	// format and chat are nil for plain text.
	format *chatFormat
	chat   *parse.Prompt
	// seen holds the images that the soft tokens stand for, and is nil without any.
	seen *vision.Seen

	// stopTokens are the request's own, and preserved the control tokens that it wants spelled out.
	stopTokens map[int32]bool
	preserved  map[string]bool
	// reasoningEnd is what is forced once the budget for reasoning is spent.
	reasoningEnd []int32
}

// Plan checks a request for a context of so many tokens. What is wrong with the request is a *RequestError.
func (d *Decoder) Plan(ctx context.Context, r Request, contextLength int) (*Plan, error) {
	p := &Plan{Request: r, decoder: d, context: contextLength}
	if err := p.see(ctx); err != nil {
		return nil, err
	}
	for _, step := range []func() error{p.checkStops, p.settleSampling, p.tokenize, p.checkPrompts, p.settleTokens} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	if err := p.constrain(ctx); err != nil {
		return nil, err
	}
	return p, nil
}

// Settings returns the sampling settings in force.
func (p *Plan) Settings() Sampling { return p.chain.Settings() }

// Sequences returns how many answers there are. Those to one prompt are neighbours.
func (p *Plan) Sequences() int { return len(p.Tokens) * p.each() }

func (p *Plan) each() int { return max(p.Choices, 1) }

// Slow reports whether the time to pick a token is in the client's hands. Such work must stay off a shared step.
func (p *Plan) Slow() bool { return p.start != nil || !p.chain.Quick() }

func (p *Plan) settleSampling() (err error) {
	d := p.decoder
	settings := d.Sampling(p.Request)
	if len(d.suppressed) > 0 {
		asked := settings.Bias
		settings.Bias = map[int32]float32{}
		maps.Copy(settings.Bias, asked)
		for _, token := range d.suppressed {
			settings.Bias[token] = sample.Banned
		}
	}
	p.chain, err = sample.NewChain(settings, d.Language.Tokenizer, d.size)
	if wrong, ok := errors.AsType[*sample.SettingError](err); ok {
		return &RequestError{wrong.Name, err}
	}
	return err
}

func (p *Plan) checkPrompts() error {
	field, room, total := "prompt", 1, 0
	if p.chat != nil {
		field = "messages"
	}
	if p.PromptOnly {
		room = 0
	}
	for _, tokens := range p.Tokens {
		switch {
		case len(tokens) == 0:
			return invalid(field, "the prompt is empty: give some text")
		case len(tokens)+room > p.context:
			return &RequestError{field, &TooLongError{len(tokens), p.context}}
		case p.seen == nil && !p.decoder.has(tokens):
			return invalid(field, "the prompt has a token outside the vocabulary of %d", p.decoder.size)
		}
		total += len(tokens)
	}
	if p.Echo && p.Logprobs != nil && total*p.each()*(1+*p.Logprobs) > MaxListedLogprobs {
		return TooManyLogprobs("ask for fewer with each token, or send fewer prompts at a time")
	}
	return nil
}

func (d *Decoder) has(tokens []int32) bool {
	return !slices.ContainsFunc(tokens, func(token int32) bool { return token < 0 || int(token) >= d.size })
}

// checkStops checks the ways in which a request ends its answers.
func (p *Plan) checkStops() error {
	switch {
	case len(p.Stop) > maxStops || slices.ContainsFunc(p.Stop, func(s string) bool { return len(s) > maxStopBytes }):
		return invalid("stop", "a request may have %d stop strings of %d bytes each", maxStops, maxStopBytes)
	case len(p.StopTokens) > maxStopTokens:
		return invalid("stop_token_ids", "a request may have %d stop tokens", maxStopTokens)
	case !p.decoder.has(p.StopTokens):
		return invalid("stop_token_ids", "stop_token_ids has a token outside the vocabulary of %d", p.decoder.size)
	case p.MaxTokens > 0 && p.MinTokens > p.MaxTokens:
		return invalid("min_tokens", "min_tokens is %d, and the answer may have only %d", p.MinTokens, p.MaxTokens)
	}
	p.Stop = slices.DeleteFunc(slices.Clone(p.Stop), func(s string) bool { return s == "" })
	return nil
}

// settleTokens finds the tokens that end an answer, those that are text in it, and those that end its reasoning.
func (p *Plan) settleTokens() error {
	p.stopTokens, p.preserved = map[int32]bool{}, map[string]bool{}
	for _, token := range p.StopTokens {
		p.stopTokens[token] = true
	}
	for _, spelling := range p.Preserved {
		p.preserved[spelling] = true
	}
	if p.chat == nil {
		p.vocabulary = p.decoder.plain()
		return nil
	}
	p.vocabulary = p.format.vocabulary
	if p.ReasoningBudget == nil || p.chat.ReasoningEnd() == "" {
		return nil
	}
	b := &promptBuilder{language: p.decoder.Language, limit: p.context}
	b.text(p.ReasoningBudgetMessage, false, false)
	b.text(p.chat.ReasoningEnd(), false, true)
	if b.err != nil {
		// The cause is not wrapped, since a message that is too long would pass for a prompt that is.
		return invalid("reasoning_budget_message", "reasoning_budget_message cannot be used: %s", b.err.Error())
	}
	p.reasoningEnd = b.tokens
	return nil
}

// ends reports whether a token ends the answer.
func (p *Plan) ends(token int32) bool { return p.vocabulary.ends[token] || p.stopTokens[token] }

// spells reports whether a token is part of the answer's text.
func (p *Plan) spells(token int32) bool {
	return p.vocabulary.pieces[token] != "" || p.Special ||
		p.preserved[string(p.decoder.Language.Tokenizer.Piece(token))]
}
