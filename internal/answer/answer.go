// Package answer takes a model's text apart as it comes: into reasoning, content and tool
// calls, up to a stop string. How the text is cut into pieces does not change the result.
// It imports grammar and pyjson.
package answer

import (
	"strings"
)

// The markers of a block of reasoning.
const (
	ThinkStart = "<think>"
	ThinkEnd   = "</think>"
)

// Options says what to look for.
type Options struct {
	Stop []string
	// Reasons lets the text begin with a block of reasoning. Thinking says that the prompt has opened one.
	Reasons, Thinking bool
	// Tools are the names that may be called, in the Syntax.
	Tools  []string
	Syntax Syntax
}

// Part has one of its fields set.
type Part struct {
	Reasoning, Content string
	Call               *Call
}

// Call is a whole tool call.
type Call struct {
	Name string
	// Arguments is a JSON object, and Text all the call's JSON, both as the model wrote them.
	Arguments, Text string
}

type phase int

const (
	opening phase = iota // a block of reasoning may still begin
	reasoning
	content
)

// Parser reads one answer.
type Parser struct {
	Options
	// Stopped is the stop string that has ended the text, if one has.
	Stopped string
	// Calls is how many have been reported.
	Calls int

	unstopped string // may be the start of a stop string
	pending   string // not yet told apart
	phase     phase
	fresh     bool   // white space is dropped, as at the start of a part
	spoken    bool   // there has been content
	drafted   []Call // within the reasoning
	parts     []Part
}

// NewParser returns a Parser at the start of an answer.
func NewParser(o Options) *Parser {
	p := &Parser{Options: o, phase: content}
	if o.Thinking {
		p.phase, p.fresh = reasoning, true
	} else if o.Reasons {
		p.phase = opening
	}
	return p
}

// Push takes whole characters, and returns the parts that are now certain.
func (p *Parser) Push(text string) []Part { return p.read(text, false) }

// End returns the rest.
func (p *Parser) End() []Part {
	parts := p.read("", true)
	if p.Calls == 0 && !p.spoken { // the model never left its reasoning to make them
		for _, call := range p.drafted {
			parts, p.Calls = append(parts, Part{Call: &call}), p.Calls+1
		}
	}
	return parts
}

func (p *Parser) read(text string, end bool) []Part {
	if p.Stopped == "" {
		p.pending += p.untilStop(text, end)
	}
	p.parts = nil
	for p.advance(end || p.Stopped != "") {
	}
	return p.parts
}

// untilStop returns what is now certain to come before any stop string.
func (p *Parser) untilStop(text string, end bool) string {
	text = p.unstopped + text
	cut, finish := len(text), len(text)+1
	for _, stop := range p.Stop { // the first to be complete counts
		if at := strings.Index(text, stop); at >= 0 && at+len(stop) < finish {
			cut, finish, p.Stopped = at, at+len(stop), stop
		}
	}
	if p.Stopped == "" && !end {
		cut -= overlap(text, p.Stop)
	}
	p.unstopped = text[cut:]
	return text[:cut]
}

// overlap returns the length of the longest end of text that begins one of the markers.
func overlap(text string, markers []string) (longest int) {
	for _, marker := range markers {
		for count := min(len(marker)-1, len(text)); count > longest; count-- {
			if strings.HasSuffix(text, marker[:count]) {
				longest = count
			}
		}
	}
	return longest
}

const blank = " \t\r\n"

// advance deals with the start of what is pending, and reports whether to go on.
func (p *Parser) advance(end bool) bool {
	trimmed := strings.TrimLeft(p.pending, blank)
	if p.fresh {
		p.pending = trimmed
	}
	if p.phase == opening {
		rest, opened := strings.CutPrefix(trimmed, ThinkStart)
		if !opened && !end && strings.HasPrefix(ThinkStart, trimmed) {
			return false
		}
		if p.phase = content; opened {
			p.phase, p.pending, p.fresh = reasoning, rest, true
		}
		return true
	}
	markers := p.markers()
	at, marker := len(p.pending), ""
	for _, candidate := range markers {
		if i := strings.Index(p.pending, candidate); i >= 0 && i < at {
			at, marker = i, candidate
		}
	}
	if marker == "" && !end {
		at -= overlap(p.pending, markers)
	}
	if marker == "" && end && p.phase == content || len(markers) == 0 {
		p.emit(at)
		return false
	}
	p.emit(len(strings.TrimRight(p.pending[:at], blank))) // white space before a marker is dropped
	switch marker {
	case "":
		return false
	case ThinkEnd:
		_, p.pending, _ = strings.Cut(p.pending, ThinkEnd)
		p.phase, p.fresh = content, true
		return true
	}
	return p.takeCalls(marker, end)
}

func (p *Parser) markers() (markers []string) {
	if p.phase == reasoning {
		markers = append(markers, ThinkEnd)
	}
	if len(p.Tools) > 0 {
		markers = append(markers, p.Syntax.marker())
	}
	if len(p.Tools) > 0 && p.Syntax == Llama && p.phase == content && !p.spoken {
		markers = append(markers, "{")
	}
	return markers
}

// emit reports the first bytes of what is pending.
func (p *Parser) emit(count int) {
	text := p.pending[:count]
	if p.pending = p.pending[count:]; text == "" {
		return
	}
	if p.fresh = false; p.phase == reasoning {
		p.parts = append(p.parts, Part{Reasoning: text})
	} else {
		p.parts, p.spoken = append(p.parts, Part{Content: text}), true
	}
}

// takeCalls reads what follows the marker, which only white space comes before. What turns
// out to be no call is text.
func (p *Parser) takeCalls(marker string, end bool) bool {
	at := strings.Index(p.pending, marker) + len(marker)
	text := p.pending[at:]
	if marker == "{" {
		text = p.pending[at-1:]
	}
	inner, leaves := strings.TrimLeft(text, blank), false
	if p.phase == reasoning { // a call may begin before the block ends
		if !end && len(inner) < len(ThinkEnd) && strings.HasPrefix(ThinkEnd, inner) {
			return false
		}
		text, leaves = strings.CutPrefix(inner, ThinkEnd)
	}
	calls, rest, status := p.parse(text, end)
	switch {
	case status == partial && !end:
		return false
	case status != whole:
		p.emit(at)
		return true
	case leaves:
		p.phase = content
	}
	p.pending, p.fresh = rest, true
	for _, call := range calls {
		if p.phase == reasoning {
			p.drafted = append(p.drafted, call)
		} else {
			p.parts, p.Calls = append(p.parts, Part{Call: &call}), p.Calls+1
		}
	}
	return true
}
