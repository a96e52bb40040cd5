package parse

import (
	"cmp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/decode/grammar"
)

// part is a piece of a grammar, which is given the place that follows it.
type part = func(next grammar.Place) grammar.Place

// mostCalls limits a constrained answer, which a weak model would otherwise fill with calls.
const mostCalls = 4

// Constrain returns the start of a grammar for the whole answer: any reasoning that the prompt allows, and then
// either calls of the tools or the content. With a nil content the model must call. From now on the prompt's parsers
// report content as it is written, whatever markers it holds.
func (p *Prompt) Constrain(b *grammar.Builder, content func(next grammar.Place) grammar.Place) grammar.Place {
	f := p.format
	text := b.Either()
	if content != nil {
		text, p.verbatim = content(grammar.End), true
	}
	if p.Prefill != "" && content != nil {
		return text
	}
	calls := p.newCallGrammar(b)
	// If the content may begin with white space, that before it is exactly the template's, for the parser to tell
	// them apart.
	p.exactSpace = strings.ContainsFunc(blank, func(c rune) bool {
		return b.After(string(c), text).Possible()
	})
	closer := trim(p.reason.close)
	firstCall, reasonedCall := calls.start(calls.first), calls.start(cmp.Or(calls.afterReasoning, calls.first))
	if strings.Contains(calls.first, harmonyChannel) {
		usual := calls.start(harmonyCall)
		firstCall, reasonedCall = b.Either(firstCall, usual), b.Either(reasonedCall, usual)
	}
	if f.manyMessages && content == nil {
		// A model may open a message to the user, which must then stay empty.
		afterMessage := b.Text(f.contentOpen+closer, reasonedCall)
		firstCall, reasonedCall = b.Either(firstCall, afterMessage), b.Either(reasonedCall, afterMessage)
	}
	afterReasoning := func(space string) grammar.Place {
		rest := b.Text(f.contentAfterReasoning, text)
		if p.exactSpace {
			return b.Either(reasonedCall, b.Text(space, rest))
		}
		return b.Either(reasonedCall, b.Space(rest))
	}
	switch {
	case p.Prefill != "":
		return calls.start(p.afterContent(calls.syntax))
	case p.pastReasoning && !f.manyMessages:
		return afterReasoning("")
	case p.inReasoning:
		return b.Until(closer, afterReasoning(endingSpace(p.reason.close)))
	}
	direct := b.Either(firstCall, b.Text(f.space+f.contentOpen, text))
	if closer == "" {
		return direct
	}
	rest := afterReasoning(endingSpace(p.reason.close))
	reasoning := b.Text(trim(p.reason.open), b.Until(closer, rest))
	if !f.manyMessages {
		// Some models decline to reason by closing at once.
		reasoning = b.Either(reasoning, b.Text(closer, rest))
	}
	return b.Either(direct, b.Text(f.space, reasoning))
}

func endingSpace(text string) string { return text[len(strings.TrimRight(text, blank)):] }

// afterContent returns a first pattern that the parser takes in the middle of content.
func (p *Prompt) afterContent(s *syntax) string {
	firsts := s.firsts()
	return firsts[max(0, slices.IndexFunc(firsts, isMarked))]
}

// callGrammar takes calls of a prompt's tools.
type callGrammar struct {
	*syntax
	b     *grammar.Builder
	names []string
	// arguments take those of each tool. end is the pattern that ends any call, and later is what follows the first.
	arguments []part
	end       string
	later     grammar.Place
}

// newCallGrammar uses the model's own syntax if that can spell the arguments of all the tools, and otherwise the one
// that the parser takes from every model.
func (p *Prompt) newCallGrammar(b *grammar.Builder) *callGrammar {
	g := &callGrammar{syntax: p.format.calls, b: b, names: p.names}
	for i := 0; g.keyed != nil && i < len(p.tools); i++ {
		arguments, ok := keyedArguments(b, p.format.readers[0], p.tools[i])
		g.arguments = append(g.arguments, b.Once(func(grammar.Place) grammar.Place { return arguments }))
		if !ok {
			g.syntax, g.arguments = hermes, nil
		}
	}
	for i := 0; g.keyed == nil && i < len(p.tools); i++ {
		notation := grammar.Notation{PythonWords: g.python, SingleQuotes: g.python}
		arguments := b.Arguments(p.tools[i].Parameters, p.tools[i].Strict, notation)
		g.arguments = append(g.arguments, func(next grammar.Place) grammar.Place { return b.Value(arguments, next) })
	}
	// A call's end may hold its name, so it goes with the call.
	closing := strings.TrimRight(g.closing, blank)
	g.end = closing
	if g.next != "" {
		g.end = commonStart(g.next, closing)
	}
	g.later = fill(b, closing[len(g.end):], "", grammar.End)
	if !p.forcesOne && g.next != "" {
		// White space after a call must not commit the model to another.
		g.later = b.Either(g.later, fill(b, g.closing[len(g.end):], "", grammar.End))
		another := func(next grammar.Place) grammar.Place { return g.call(g.next[len(g.end):], next) }
		g.later = b.Repeat(0, mostCalls-1, another, g.later)
	}
	return g
}

// start takes a run of calls that begins with a pattern. Without tools it takes nothing.
func (g *callGrammar) start(first string) grammar.Place {
	return g.b.Space(g.call(trimLeft(first), g.later))
}

// call takes a pattern that leads to arguments, for any of the tools, and then that tool's arguments.
func (g *callGrammar) call(pattern string, next grammar.Place) grammar.Place {
	choices := make([]grammar.Place, len(g.names))
	for i, name := range g.names {
		end := fill(g.b, g.end, name, next)
		if g.keyed != nil && strings.HasSuffix(pattern, "\n") {
			// Some templates leave an empty line for no arguments.
			end = g.b.Either(end, g.b.Text("\n", end))
		}
		choices[i] = fill(g.b, pattern, name, g.arguments[i](end))
	}
	return g.b.Either(choices...)
}

// fill takes a pattern with a name in it, and with any id or number.
func fill(b *grammar.Builder, pattern, name string, next grammar.Place) grammar.Place {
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
			next = b.Regexp(`[0-9]{1,4}`, next)
		case holeID:
			next = b.Regexp(`[0-9A-Za-z_-]{1,40}`, next)
		}
		pattern = pattern[:at]
	}
}
