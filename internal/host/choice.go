package host

import (
	"math"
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

func newChoice(s *Stream, m *loaded, p *plan, index int) *choice {
	c := &choice{
		plan: p, stream: s, model: m, index: index, text: m.language.Tokenizer.NewStream(), parser: answer.NewParser(p.Stop), finish: Cut,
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

var banned = float32(math.Inf(-1))

func (c *choice) ends(token int32) bool {
	if c.chat != nil {
		return c.model.format.Ends(token)
	}
	return c.model.language.Tokenizer.IsStop(token)
}

func (c *choice) allows(token int32) bool {
	if c.ends(token) {
		return !c.IgnoreStopTokens && (c.matcher == nil || c.matcher.Complete())
	}
	return c.matcher == nil || c.model.pieces[token] != "" && c.matcher.Allows(c.model.pieces[token])
}

// pick samples freely first, and looks through the vocabulary only if that token is not allowed.
func (c *choice) pick(logits []float32, history []int32) (token int32, err error) {
	if token, err = c.sampler.Draw(logits, history); err != nil && len(c.Bias) < len(logits) || err == nil && c.allows(token) {
		return token, err
	}
	left := false
	for id := range int32(len(logits)) {
		if logits[id] != banned && !c.allows(id) {
			logits[id] = banned
		}
		left = left || logits[id] != banned && c.Bias[id] > -100
	}
	if !left {
		return 0, Invalid("logit_bias", "no token is left that the schema and the biases allow")
	}
	return c.sampler.Draw(logits, history)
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
	if piece := c.model.pieces[token]; piece != "" {
		if c.matcher != nil {
			c.matcher.Take(piece)
		}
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
