package host

import (
	"context"
	"errors"
	"time"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/sample"
	"github.com/zenlm/zq/internal/schedule"
	"github.com/zenlm/zq/internal/tokenizer"
)

// choice turns one sequence's logits into events.
type choice struct {
	*plan
	ctx    context.Context
	stream *Stream
	model  *loaded
	index  int

	sampler *sample.Sampler
	matcher *grammar.Matcher // or nil
	text    *tokenizer.Stream
	parser  *answer.Parser
	raw     []float32

	usage  Usage
	last   time.Time
	calls  int
	finish Finish
}

func newChoice(ctx context.Context, s *Stream, m *loaded, p *plan, index int) *choice {
	c := &choice{
		plan: p, ctx: ctx, stream: s, model: m, index: index, finish: Cut,
		text: m.language.Tokenizer.NewStream(), parser: answer.NewParser(p.Stop),
		sampler: p.chain.NewSampler(index % max(p.Choices, 1)),
	}
	if p.chat != nil {
		c.parser = p.chat.NewParser(p.Stop)
	}
	if p.grammar != nil {
		c.matcher = p.grammar.Start()
	}
	return c
}

func (c *choice) ends(token int32) bool {
	if c.chat != nil {
		return c.model.format.Ends(token)
	}
	return c.model.language.Tokenizer.IsStop(token)
}

// take reports whether a token may come next, and if so moves the grammar past it.
func (c *choice) take(token int32) (bool, error) {
	switch {
	case c.ends(token):
		return c.mayEnd(token)
	case c.matcher == nil:
		return true, nil
	}
	ok, err := c.matcher.Accept(c.ctx, token)
	return ok, unheld(c.constraintField(), err)
}

// mayEnd reports whether a stop token may come next. A GBNF grammar may itself end in one.
func (c *choice) mayEnd(token int32) (bool, error) {
	if c.IgnoreStopTokens || c.matcher == nil || c.matcher.Complete() {
		return !c.IgnoreStopTokens, nil
	}
	after := *c.matcher
	ok, err := after.Accept(c.ctx, token)
	return ok && after.Complete(), unheld(c.constraintField(), err)
}

// ban rules out all the tokens that take would refuse.
func (c *choice) ban(logits []float32) error {
	stops := map[int32]float32{}
	for _, token := range c.model.stopTokens {
		if !c.ends(token) {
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
	return 0, Invalid("logit_bias", "no token is left that the constraint and the biases allow")
}

func (c *choice) next(logits []float32, history []int32) (token int32, more bool, err error) {
	if c.Logprobs != nil {
		c.raw = append(c.raw[:0], logits...)
	}
	if token, err = c.pick(logits, history); err != nil {
		return 0, false, err
	}
	c.count(token)
	if c.ends(token) {
		c.finish = Stopped
		return token, false, nil
	}
	var events []Event
	if c.model.pieces[token] != "" {
		events = c.events(c.parser.Push(c.text.Push(token)))
	}
	if len(events) > 0 && events[0].Reasoning != "" {
		c.usage.Reasoning++
	}
	if c.Logprobs != nil {
		if events == nil {
			events = []Event{{Choice: c.index}}
		}
		events[0].Logprobs = []Logprob{c.logprob(token)}
	}
	c.stream.push(events...)
	if c.parser.Stopped != "" || c.matcher != nil && c.matcher.Over() || c.parser.Done {
		c.finish = Stopped
	}
	return token, c.finish == Cut && c.usage.Output != c.MaxTokens, nil
}

func (c *choice) count(token int32) {
	metrics, now := c.stream.host.Metrics, time.Now()
	if c.usage.Output == 0 {
		c.usage.FirstToken = now.Sub(c.stream.began)
		metrics.firstToken.Observe(c.usage.FirstToken.Seconds())
	} else {
		metrics.betweenTokens.Observe(now.Sub(c.last).Seconds())
	}
	c.sampler.Accept(token)
	c.last, c.usage.Output = now, c.usage.Output+1
}

func (c *choice) logprob(token int32) Logprob {
	likeliest, total := sample.Likeliest(c.raw, *c.Logprobs)
	of := func(token int32) Logprob {
		return Logprob{Token: token, Bytes: string(c.model.language.Tokenizer.Piece(token)), Value: max(float64(c.raw[token])-total, -9999)}
	}
	own := of(token)
	for _, other := range likeliest {
		own.Likeliest = append(own.Likeliest, of(other))
	}
	return own
}

func (c *choice) events(parts []answer.Part) (events []Event) {
	for _, part := range parts {
		e := Event{Choice: c.index, Reasoning: part.Reasoning, Content: part.Content, sampled: part.Call}
		if part.Call != nil {
			e.Call, e.CallIndex, c.calls = part.Call, c.calls, c.calls+1
		} else if e.Idle() {
			continue
		}
		events = append(events, e)
	}
	return events
}

func (c *choice) end(u schedule.Usage, err error) {
	if err == nil {
		events := c.events(append(c.parser.Push(c.text.Flush()), c.parser.End()...))
		if c.calls > 0 && c.finish == Stopped {
			c.finish = Called
		}
		c.stream.push(append(events, Event{Choice: c.index, Finish: c.finish, Stop: c.parser.Stopped})...)
	}
	if c.index%max(c.Choices, 1) == 0 {
		c.usage.Prompt, c.usage.Cached = u.Prompt, u.Memory+u.Disk
	}
	c.stream.host.Metrics.count(u, c.usage.Output)
	c.stream.end(c.usage, err)
}
