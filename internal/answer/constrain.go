package answer

import (
	"cmp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/grammar"
)

// part is a piece of a grammar, which is given the place that follows it.
type part = func(next grammar.Place) grammar.Place

// mostCalls limits a constrained answer, which a weak model would otherwise fill with calls.
const mostCalls = 4

// Constrain returns the start of a grammar for the whole answer: any reasoning that the prompt allows, and then
// either calls of the tools or the content. With a nil content the model must call.
func (p *Prompt) Constrain(b *grammar.Builder, content func(next grammar.Place) grammar.Place) grammar.Place {
	f := p.format
	s := f.calls
	if s.keyed != nil {
		s = hermes
	}
	var text, calls grammar.Place
	if content != nil {
		text = content(grammar.End)
	}
	if p.Prefill != "" && content != nil {
		return text
	}
	if len(p.tools) > 0 {
		calls = p.laterCalls(b, s)
	}
	answer := func(contentOpen, first string) grammar.Place {
		var choices []grammar.Place
		if content != nil {
			choices = append(choices, b.Text(contentOpen, text))
		}
		if len(p.tools) > 0 {
			choices = append(choices, p.call(b, s, first, calls))
		}
		return b.Either(choices...)
	}
	afterReasoning := func() grammar.Place {
		return b.Space(answer(f.contentAfterReasoning, cmp.Or(s.afterReasoning, s.first)))
	}
	switch {
	case p.Prefill != "":
		return b.Space(answer("", p.afterContent(s)))
	case p.pastReasoning:
		return afterReasoning()
	case p.inReasoning:
		return b.Until(trim(p.reason.close), afterReasoning())
	}
	direct := b.Text(f.space, answer(f.contentOpen, s.first))
	if p.reason.close == "" {
		return direct
	}
	reasoning := b.Text(f.space+trim(p.reason.open), b.Until(trim(p.reason.close), afterReasoning()))
	return b.Either(direct, reasoning)
}

// afterContent returns a first pattern that the parser takes in the middle of content.
func (p *Prompt) afterContent(s *syntax) string {
	firsts := s.firsts()
	return firsts[max(0, slices.IndexFunc(firsts, isMarked))]
}

// call takes a pattern that leads to arguments, for any of the tools, and then that tool's arguments.
func (p *Prompt) call(b *grammar.Builder, s *syntax, pattern string, next grammar.Place) grammar.Place {
	var choices []grammar.Place
	for _, tool := range p.tools {
		choices = append(choices, fill(b, pattern, tool.Name, b.JSON(b.Arguments(tool.Parameters, tool.Strict), next)))
	}
	return b.Either(choices...)
}

// laterCalls takes what follows the arguments of the first call.
func (p *Prompt) laterCalls(b *grammar.Builder, s *syntax) grammar.Place {
	closing := fill(b, strings.TrimRight(s.closing, blank), "", grammar.End)
	if p.forcesOne || s.next == "" {
		return closing
	}
	later := b.Once(func(next grammar.Place) grammar.Place { return p.call(b, s, s.next, next) })
	return b.Repeat(0, mostCalls-1, later, closing)
}

// fill takes a pattern with a name in it, and with any id or number.
func fill(b *grammar.Builder, pattern, name string, next grammar.Place) grammar.Place {
	oneOf := func(characters string) part {
		return func(next grammar.Place) grammar.Place {
			var choices []grammar.Place
			for _, c := range characters {
				choices = append(choices, b.Text(string(c), next))
			}
			return b.Either(choices...)
		}
	}
	const digits, letters, longestID = "0123456789", "abcdefghijklmnopqrstuvwxyz", 40
	for {
		at := strings.LastIndexAny(pattern, holes)
		next = b.Text(pattern[at+1:], next)
		if at < 0 {
			return next
		}
		switch pattern[at : at+1] {
		case holeName:
			next = b.Text(name, next)
		case holeCount:
			next = b.Repeat(1, 4, oneOf(digits), next)
		case holeID:
			next = b.Repeat(1, longestID, oneOf(digits+letters+strings.ToUpper(letters)+"_-"), next)
		}
		pattern = pattern[:at]
	}
}
