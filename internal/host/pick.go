package host

import (
	"errors"
	"slices"

	"github.com/zenlm/zq/internal/sample"
)

// ends reports whether a token is one of the model's own stop tokens.
func (c *choice) ends(token int32) bool {
	if c.chat != nil {
		return c.model.format.Ends(token)
	}
	return c.model.language.Tokenizer.IsStop(token)
}

// stops is ends with the request's stop tokens too.
func (c *choice) stops(token int32) bool {
	return c.ends(token) || slices.Contains(c.StopTokens, token)
}

// take reports whether a token may come next, and if so moves the grammar past it.
func (c *choice) take(token int32) (bool, error) {
	switch {
	case c.stops(token):
		return c.mayEnd(token)
	case c.matcher == nil:
		return true, nil
	}
	ok, err := c.matcher.Accept(c.ctx, token)
	return ok, unheld(c.constraintField(), err)
}

// mayEnd reports whether a stop token may come next. A GBNF grammar may itself end in one.
func (c *choice) mayEnd(token int32) (bool, error) {
	if c.usage.Output < c.MinTokens || c.IgnoreStopTokens && !slices.Contains(c.StopTokens, token) {
		return false, nil
	}
	if c.matcher == nil || c.matcher.Complete() {
		return true, nil
	}
	after := *c.matcher
	ok, err := after.Accept(c.ctx, token)
	return ok && after.Complete(), unheld(c.constraintField(), err)
}

// ban rules out all the tokens that take would refuse.
func (c *choice) ban(logits []float32) error {
	stops := map[int32]float32{}
	for _, token := range slices.Concat(c.model.stopTokens, c.StopTokens) {
		if !c.stops(token) {
			continue
		}
		ok, err := c.mayEnd(token)
		if err != nil {
			return err
		}
		stops[token] = sample.Banned
		if ok {
			stops[token] = logits[token]
		}
	}
	if c.matcher != nil {
		mask, err := c.matcher.Mask(c.ctx)
		if err != nil {
			return unheld(c.constraintField(), err)
		}
		mask.Apply(logits)
	}
	for token, logit := range stops {
		logits[token] = logit
	}
	return nil
}

// pick samples freely first, and works out a mask only if that token is not allowed.
func (c *choice) pick(logits []float32, history []int32) (int32, error) {
	for range 2 {
		token, err := c.sampler.Draw(logits, history)
		if errors.Is(err, sample.ErrNoToken) {
			break
		} else if err != nil {
			return 0, err
		}
		if ok, err := c.take(token); ok || err != nil {
			return token, err
		}
		if err := c.ban(logits); err != nil {
			return 0, err
		}
	}
	if c.usage.Output < c.MinTokens && c.matcher != nil && c.matcher.Complete() {
		return 0, Invalid("min_tokens", "the constraint ends the answer before min_tokens: lower that")
	}
	return 0, Invalid("logit_bias", "no token is left that the constraint and the biases allow")
}

// force takes a token without a draw.
func (c *choice) force(token int32) error {
	c.sampler.Force(token)
	if c.matcher == nil {
		return nil
	}
	ok, err := c.matcher.Accept(c.ctx, token)
	if err == nil && !ok {
		return Invalid("reasoning_budget_message", "the reasoning cannot be ended with reasoning_budget_message: leave it out")
	}
	return unheld(c.constraintField(), err)
}
