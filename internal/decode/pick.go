package decode

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/decode/sample"
)

var errNoToken = invalid("logit_bias", "no token is left that the constraint and the biases allow")

// pick returns the next token, with which the sampler and the grammar have gone on. It samples freely first, as
// llama.cpp does, and works out a mask only if that token is not allowed.
func (s *Sequence) pick(ctx context.Context, logits []float32, history []int32) (int32, error) {
	token, forced, err := s.force(ctx)
	if forced || err != nil {
		return token, err
	}
	token, allowed, err := s.draw(ctx, logits, history)
	if errors.Is(err, sample.ErrNoToken) && len(s.plan.Bias)+len(s.plan.TextBias) > 0 {
		return 0, errNoToken
	}
	if allowed || err != nil {
		return token, err
	}
	if err := s.mask(ctx, logits); err != nil {
		return 0, err
	}
	token, allowed, err = s.draw(ctx, s.masked, history)
	switch {
	case allowed || err != nil && !errors.Is(err, sample.ErrNoToken):
		return token, err
	case s.usage.Output < s.plan.MinTokens && s.matcher != nil && s.matcher.Complete():
		return 0, invalid("min_tokens", "the constraint ends the answer before min_tokens: lower that")
	}
	return 0, errNoToken
}

// draw samples once, and goes on with the token if it is allowed.
func (s *Sequence) draw(ctx context.Context, logits []float32, history []int32) (token int32, allowed bool, err error) {
	token, err = s.sampler.Draw(logits, history)
	if err != nil {
		return 0, false, err
	}
	if s.plan.ends(token) {
		allowed, err = s.mayEnd(ctx, token)
	} else {
		allowed, err = s.advance(ctx, token)
	}
	if allowed {
		s.sampler.Accept(token)
	}
	return token, allowed, err
}

// advance moves the grammar past a token, if it allows that.
func (s *Sequence) advance(ctx context.Context, token int32) (allowed bool, err error) {
	if s.matcher == nil {
		return true, nil
	}
	allowed, err = s.matcher.Accept(ctx, token)
	return allowed, unheld(s.plan.constraintField(), err)
}

// mayEnd reports whether a stop token may come now.
func (s *Sequence) mayEnd(ctx context.Context, token int32) (bool, error) {
	p := s.plan
	switch {
	case p.IgnoreStopTokens && !p.stopTokens[token] || s.usage.Output < p.MinTokens:
		return false, nil
	case s.matcher == nil || s.matcher.Complete():
		return true, nil
	case p.vocabulary.pieces[token] != "":
		// The grammar needs more text, and that of a stop token is left out.
		return false, nil
	}
	// A GBNF grammar may itself end in a stop token.
	after := *s.matcher
	allowed, err := after.Accept(ctx, token)
	return allowed && after.Complete(), unheld(p.constraintField(), err)
}

// mask makes a copy of the logits in which all that draw would turn down is banned.
func (s *Sequence) mask(ctx context.Context, logits []float32) error {
	s.masked = append(s.masked[:0], logits...)
	if s.matcher != nil {
		mask, err := s.matcher.Mask(ctx)
		if err != nil {
			return unheld(s.plan.constraintField(), err)
		}
		mask.Apply(s.masked)
	}
	for _, ends := range []map[int32]bool{s.plan.vocabulary.ends, s.plan.stopTokens} {
		for token := range ends {
			allowed, err := s.mayEnd(ctx, token)
			if err != nil {
				return err
			}
			s.masked[token] = sample.Banned
			if allowed {
				s.masked[token] = logits[token]
			}
		}
	}
	return nil
}

// force returns the next token of the text that ends reasoning, once the budget for that is spent.
func (s *Sequence) force(ctx context.Context) (token int32, forced bool, err error) {
	p := s.plan
	spent := p.reasoningEnd != nil && s.parser.Reasoning() && s.usage.Reasoning >= *p.ReasoningBudget
	if spent && len(s.forced) == 0 && s.undecoded == 0 {
		s.forced = p.reasoningEnd
	}
	if len(s.forced) == 0 {
		return 0, false, nil
	}
	token, s.forced = s.forced[0], s.forced[1:]
	forced, err = s.advance(ctx, token)
	if err == nil && !forced {
		err = invalid("reasoning_budget_message",
			"the reasoning cannot be ended with reasoning_budget_message: leave it out")
	}
	s.sampler.Force(token)
	return token, forced, err
}
