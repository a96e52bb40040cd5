package host

import (
	"context"
	"slices"
	"strings"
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

	// echoed, if not nil, is yet to be sent.
	echoed *Echoed
	// dictated is the rest of the tokens that are being forced.
	dictated []int32
	// inCharacter says that the last token ended within one.
	inCharacter bool
	lines       lines

	usage Usage
	// The scheduler started on the prompt, and the first and last tokens came, at these times.
	started, first, last time.Time
	calls                int
	// ending is the last event. Its Finish is "" until the answer has ended by its own rules.
	ending Event
}

func newChoice(ctx context.Context, s *Stream, m *loaded, p *plan, index int) *choice {
	c := &choice{
		plan: p, ctx: ctx, stream: s, model: m, index: index, text: m.language.Tokenizer.NewStream(),
		parser: answer.NewParser(p.Stop), sampler: p.chain.NewSampler(index % max(p.Choices, 1)),
		ending: Event{Choice: index},
	}
	if p.chat != nil {
		c.parser = p.chat.NewParser(slices.Concat(p.Stop, m.stops))
	}
	if p.start != nil {
		c.matcher = new(*p.start)
	}
	return c
}

// task returns the choice as the scheduler takes it.
func (c *choice) task() schedule.Task {
	number := c.index / max(c.Choices, 1)
	return schedule.Task{
		Context: c.ctx, Variant: c.model.variant, Prompt: c.prompts[number], Progress: c.progress, Score: c.echo(number),
		Next: c.next, Slow: c.matcher != nil || !c.chain.Quick(), End: c.end,
	}
}

func (c *choice) progress(u schedule.Usage, done int) {
	if c.started.IsZero() {
		c.started = time.Now()
	}
	c.usage.Prompt, c.usage.Cached = u.Prompt, u.Memory+u.Disk
	if c.ReportProgress {
		c.send(Event{Choice: c.index, Progress: &Progress{u.Prompt, c.usage.Cached, done, time.Since(c.started)}})
	}
}

func (c *choice) send(events ...Event) { c.stream.push(c.index, c.usage, events...) }

func (c *choice) next(logits []float32, history []int32) (token int32, more bool, err error) {
	if c.first.IsZero() {
		if err := c.begin(); err != nil || c.PromptOnly {
			return 0, false, err
		}
	}
	if c.Logprobs != nil {
		c.raw = append(c.raw[:0], logits...)
	}
	token, isForced := c.forced()
	if isForced {
		err = c.force(token)
	} else {
		token, err = c.pick(logits, history)
	}
	if err != nil {
		return 0, false, err
	}
	details := c.details(token)
	if !isForced {
		c.sampler.Accept(token)
	}
	c.count()
	if !isForced && c.stops(token) {
		c.stopAt(token, details)
	} else {
		c.write(token, details)
	}
	return token, c.ending.Finish == "", nil
}

// begin follows the work on the prompt.
func (c *choice) begin() error {
	c.first = time.Now()
	c.usage.FirstToken, c.usage.PromptTime = c.first.Sub(c.stream.began), c.first.Sub(c.started)
	if c.PromptOnly {
		c.ending.Finish = Cut
	}
	if c.echoed == nil {
		return nil
	}
	if err := checkEchoed(c.echoed); err != nil {
		return err
	}
	c.send(Event{Choice: c.index, Prompt: c.echoed})
	return nil
}

// details returns an event with what the request wants to know of a token.
func (c *choice) details(token int32) Event {
	e := Event{Choice: c.index}
	if c.Logprobs != nil {
		e.Logprobs = []Logprob{c.logprob(token)}
	}
	if c.ReturnTokens {
		e.Tokens = []int32{token}
	}
	return e
}

func (c *choice) count() {
	metrics, now := c.stream.host.Metrics, time.Now()
	if c.usage.Output == 0 {
		metrics.firstToken.Observe(c.usage.FirstToken.Seconds())
	} else {
		metrics.betweenTokens.Observe(now.Sub(c.last).Seconds())
	}
	c.last, c.usage.OutputTime = now, now.Sub(c.first)
	c.usage.Output++
}

// stopAt ends the answer at a stop token. A chat's log probabilities are only those of its text.
func (c *choice) stopAt(token int32, details Event) {
	c.ending.Finish, c.ending.Tokens = Stopped, details.Tokens
	if c.chat == nil {
		c.ending.Logprobs = details.Logprobs
	}
	if c.KeepStop && (c.shows(token) || !c.ends(token) && c.model.pieces[token] != "") {
		c.send(c.events(c.parser.Push(c.text.Push(token)))...)
	}
}

// shows reports whether the request wants a control token to be spelled out.
func (c *choice) shows(token int32) bool {
	return c.Special || slices.Contains(c.Preserved, string(c.model.language.Tokenizer.Piece(token)))
}

// write adds a token to the answer.
func (c *choice) write(token int32, details Event) {
	var events []Event
	piece, wasReasoning, isCut := c.model.pieces[token], c.parser.Reasoning(), false
	if piece != "" || c.shows(token) {
		text := c.text.Push(token)
		c.inCharacter = piece != "" && !strings.HasSuffix(text, piece[len(piece)-1:])
		text, isCut = c.withinLines(text)
		events = c.events(c.parser.Push(text))
	}
	if wasReasoning || slices.ContainsFunc(events, func(e Event) bool { return e.Reasoning != "" }) {
		c.usage.Reasoning++
	}
	if len(events) > 0 {
		events[0].Logprobs, events[0].Tokens = details.Logprobs, details.Tokens
	} else if !details.Idle() {
		events = []Event{details}
	}
	c.send(events...)
	switch {
	case c.parser.Stopped != "" || c.parser.Done || c.matcher != nil && c.matcher.Over():
		c.ending.Finish = Stopped
	case isCut || c.usage.Output == c.MaxTokens:
		c.ending.Finish = Cut
	}
}

func (c *choice) events(parts []answer.Part) (events []Event) {
	for _, part := range parts {
		e := Event{
			Choice: c.index, Reasoning: part.Reasoning, Content: part.Content,
			Opened: part.Begin, Arguments: part.Arguments, Call: part.Call, CallIndex: c.calls, sampled: part.Call,
		}
		if part.Call != nil {
			c.calls++
		}
		if !e.Idle() {
			events = append(events, e)
		}
	}
	return events
}

func (c *choice) end(u schedule.Usage, err error) {
	c.usage.Prompt, c.usage.Cached = u.Prompt, u.Memory+u.Disk
	c.usage.Drafted, c.usage.Accepted = u.Drafted, u.Accepted
	var events []Event
	if err == nil {
		events = c.lastEvents()
	}
	c.send(events...)
	c.stream.host.Metrics.count(u, c.usage.Output)
	c.stream.end(err)
}

func (c *choice) lastEvents() []Event {
	events := c.events(append(c.parser.Push(c.text.Flush()), c.parser.End()...))
	last := c.ending
	last.Usage = new(c.usage)
	if slices.Contains(c.Stop, c.parser.Stopped) {
		last.Stop = c.parser.Stopped
	}
	if c.KeepStop && last.Stop != "" {
		events = append(events, Event{Choice: c.index, Content: last.Stop})
	}
	if last.Finish == "" {
		last.Finish, last.Full = Cut, true
	}
	if last.Finish == Stopped && c.parser.Calls > 0 {
		last.Finish = Called
	}
	return append(events, last)
}
