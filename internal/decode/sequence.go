package decode

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// Sequence turns the logits of one answer into events. It is given Next for as long as that wants more, and then
// End. Only Score is safe for concurrent use.
type Sequence struct {
	// Prompt is the tokens that it continues.
	Prompt []int32

	plan  *Plan
	index int

	sampler *sample.Sampler
	matcher *grammar.Matcher // or nil
	masked  []float32
	forced  []int32

	text *tokenizer.Stream
	// undecoded is how many bytes of an unfinished character the text holds back.
	undecoded int
	line      line
	parser    *parse.Parser

	echo       *Echoed // until it is given
	usage      Usage
	firstToken time.Time
	calls      int
	// last is the event that will end the answer.
	last Event
}

// Start begins one of the plan's Sequences.
func (p *Plan) Start(index int) *Sequence {
	s := &Sequence{
		Prompt: p.Tokens[index/p.each()], plan: p, index: index,
		sampler: p.chain.NewSampler(index % p.each()),
		text:    p.decoder.Language.Tokenizer.NewStream(),
		parser:  parse.NewParser(p.Stop),
		last:    Event{Choice: index},
	}
	s.usage.Prompt = len(s.Prompt)
	if p.chat != nil {
		s.parser = p.chat.NewParser(slices.Concat(p.Stop, p.format.stops))
	}
	if p.start != nil {
		s.matcher = new(*p.start)
	}
	if p.Echo {
		s.echo = s.newEcho()
	}
	return s
}

// Usage has the counts of the Prompt, the Output and the Reasoning so far.
func (s *Sequence) Usage() Usage { return s.usage }

// Next picks the token that follows the history, which is the prompt and the answer so far. logits is not changed.
// more says that the answer goes on.
func (s *Sequence) Next(
	ctx context.Context, logits []float32, history []int32,
) (token int32, events []Event, more bool, err error) {
	p := s.plan
	if s.echo != nil {
		// This is the work of damaged weights, which a draw would have reported.
		if slices.ContainsFunc(s.echo.Logprobs, func(l Logprob) bool { return math.IsNaN(l.Value) }) {
			return 0, nil, false, sample.ErrNoToken
		}
		events, s.echo = []Event{{Choice: s.index, Prompt: s.echo}}, nil
	}
	if p.PromptOnly {
		s.last.Finish = Cut
		return 0, events, false, nil
	}
	token, err = s.pick(ctx, logits, history)
	if err != nil {
		return 0, nil, false, err
	}
	if s.usage.Output == 0 {
		s.firstToken = time.Now()
	}
	s.usage.Output++
	if p.ends(token) {
		s.last.Finish = Stopped
		s.annotate(&s.last, token, logits)
		if p.KeepStop && p.spells(token) {
			events = append(events, s.read(token)...)
		}
		return token, events, false, nil
	}

	own := s.read(token)
	if p.Logprobs != nil || p.ReturnTokens {
		if len(own) == 0 {
			own = []Event{{Choice: s.index}}
		}
		s.annotate(&own[0], token, logits)
	}
	switch {
	case s.parser.Stopped != "" || s.parser.Done || s.matcher != nil && s.matcher.Over():
		s.last.Finish = Stopped
	case s.usage.Output == p.MaxTokens:
		s.last.Finish = Cut
	case len(history)+1 >= p.context:
		s.last.Finish, s.last.Full = Cut, true
	}
	return token, append(events, own...), s.last.Finish == "", nil
}

// read gives a token's text to the parser, unless a limit on lines cuts it.
func (s *Sequence) read(token int32) []Event {
	p := s.plan
	if !p.spells(token) {
		return nil
	}
	text := s.text.Push(token)
	s.undecoded = max(0, s.undecoded+len(p.vocabulary.pieces[token])-len(text))
	if at := s.line.findOutdent(text, p.Indent); at >= 0 {
		text, s.last.Finish = text[:at], Cut
		s.text.Flush()
	}
	if p.MaxTime > 0 && strings.Contains(text, "\n") && time.Since(s.firstToken) > p.MaxTime {
		s.last.Finish = Cut
	}
	wasReasoning := s.parser.Reasoning()
	events := s.events(s.parser.Push(text))
	gaveReasoning := slices.ContainsFunc(events, func(e Event) bool { return e.Reasoning != "" })
	if gaveReasoning || wasReasoning && s.parser.Reasoning() {
		s.usage.Reasoning++
	}
	return events
}

// line follows the indentation of a text.
type line struct {
	// blank says that a line after the first has only its indent so far.
	blank  bool
	indent int
}

// findOutdent takes more text, and returns where in it a line turns out to be indented by less than least, or -1.
func (l *line) findOutdent(text string, least int) int {
	for at := range len(text) {
		switch c := text[at]; {
		case l.blank && (c == ' ' || c == '\t'):
			l.indent++
		case l.blank && l.indent < least:
			return at
		default:
			l.blank, l.indent = c == '\n', 0
		}
	}
	return -1
}

func (s *Sequence) events(parts []parse.Part) (events []Event) {
	for _, part := range parts {
		e := Event{
			Choice: s.index, Reasoning: part.Reasoning, Content: part.Content,
			Opened: part.Begin, Arguments: part.Arguments, Call: part.Call,
		}
		if e.Opened != nil || e.Arguments != "" || e.Call != nil {
			e.CallIndex = s.calls
		}
		if e.Call != nil {
			s.calls++
		}
		if !e.Idle() {
			events = append(events, e)
		}
	}
	return events
}

// End returns the rest of the answer. The last event has Finish, and the Usage that the decoder knows of.
func (s *Sequence) End() []Event {
	parts := append(s.parser.Push(s.text.Flush()), s.parser.End()...)
	s.last.Usage = new(s.usage)
	if slices.Contains(s.plan.Stop, s.parser.Stopped) {
		s.last.Stop = s.parser.Stopped
	}
	if s.plan.KeepStop && s.parser.Reasoning() && !s.plan.RawReasoning {
		parts = append(parts, parse.Part{Reasoning: s.last.Stop})
	} else if s.plan.KeepStop {
		parts = append(parts, parse.Part{Content: s.last.Stop})
	}
	events := s.events(parts)
	if s.last.Finish == Stopped && s.parser.Calls > 0 {
		s.last.Finish = Called
	}
	return append(events, s.last)
}
