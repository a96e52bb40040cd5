package parse

import (
	"crypto/rand"
	"encoding/json"
	"slices"
	"strings"
)

// callState is the call that is being read.
type callState struct {
	*callReader
	id, name  string
	arguments []byte
	// text is the call as it was written, from the start of its envelope or its marker.
	text    []byte
	literal literal
	// closed is how many of the closers have been passed.
	closed   int
	argument argumentState
}

// beginCall acts on a marker that begins a call.
func (p *Parser) beginCall(m marker, f found) {
	head := p.take(f.length)
	p.call = callState{callReader: m.reader, text: []byte(head)}
	if m.meaning == beginsEnvelope {
		p.step = func() bool { return p.inEnvelope(len(head)) }
		return
	}
	p.call.text = p.call.text[max(0, strings.LastIndexByte(head, '{')):]
	p.begin(f.name)
	p.step = p.inJSON
	if m.reader.keyed != nil {
		p.addArguments("{")
		p.step = p.betweenArguments
	}
}

// shortID is the length of the only ids that Mistral's templates take.
const shortID = 9

func (p *Parser) begin(name string) {
	p.call.id, p.call.name = "call_"+rand.Text(), name
	if p.prompt.format.dialect.shortIDs {
		p.call.id = rand.Text()[:shortID]
	}
	p.space = p.space[:0]
	p.parts = append(p.parts, Part{Begin: &Call{ID: p.call.id, Name: name}})
}

func (p *Parser) addArguments(piece string) {
	if piece != "" {
		p.call.arguments = append(p.call.arguments, piece...)
		p.parts = append(p.parts, Part{Arguments: piece})
	}
}

// finish reports the call, and goes on to what follows it. It is not counted if the text ended within it.
func (p *Parser) finish(complete bool) bool {
	call := &Call{ID: p.call.id, Name: p.call.name, Arguments: string(p.call.arguments)}
	text := trim(string(p.call.text))
	if p.call.envelope != nil && json.Valid([]byte(text)) && strings.Contains(text, call.Arguments) {
		call.Text = text
	}
	p.parts = append(p.parts, Part{Call: call})
	if complete {
		p.Calls++
	}
	p.Done, p.step = p.prompt.oneCall || !complete, p.afterCall
	return true
}

// readLiteral gives what is pending to the call's literal.
func (p *Parser) readLiteral() status {
	rest, s := p.call.literal.read(p.pending)
	p.call.text = append(p.call.text, p.take(len(p.pending)-len(rest))...)
	if s == partial && p.ended {
		return wrong
	}
	return s
}

// inJSON passes on arguments that are one object.
func (p *Parser) inJSON() bool {
	s := p.readLiteral()
	p.addArguments(p.call.literal.take())
	switch {
	case s == wrong:
		p.step = p.inBrokenCall
	case s == whole && p.call.envelope == nil:
		p.finish(true)
	case s == whole:
		p.call.literal = literal{closers: []byte{'}'}, expects: aComma}
		p.step = p.afterArguments
	}
	return s != partial
}

// afterArguments passes over the rest of an envelope. The call stands even if that is faulty.
func (p *Parser) afterArguments() bool {
	if p.readLiteral() == partial {
		return false
	}
	return p.finish(true)
}

// inBrokenCall passes on the rest of a call that does not follow its syntax, as arguments that are no JSON. The
// client can then tell the model so, where a guess at what was meant could do harm.
func (p *Parser) inBrokenCall() bool {
	at, s := len(p.pending), wrong
	closer := slices.IndexFunc(p.call.closers, isTag)
	if closer >= 0 {
		tag := p.call.closers[closer]
		at, s = p.search([]string{tag}, tag[:1])
	}
	p.addArguments(p.take(at))
	if s == whole || p.ended {
		return p.finish(s == whole)
	}
	return false
}

// inEnvelope reads a whole object that may be a call. It follows a marker of the given length.
func (p *Parser) inEnvelope(markerLength int) bool {
	s := p.readLiteral()
	if s == partial {
		return false
	}
	written := string(p.call.text)
	name, arguments := p.call.envelope.open(p.call.literal.take())
	switch {
	case s == whole && slices.Contains(p.prompt.names, name) && strings.HasPrefix(arguments, "{"):
		p.call.text = p.call.text[markerLength:]
		p.begin(name)
		p.addArguments(arguments)
		return p.finish(true)
	case s == wrong && p.ended && p.pending == "" && isMarked(written) && strings.Count(written, "{") == 1:
		// The text was cut off before the arguments began.
		p.Done = true
		return true
	}
	// It is no call, so it is text after all.
	p.pending, p.offset = written+p.pending, p.offset-len(written)
	p.step = p.inContent
	p.sayWithoutStrays(len(written))
	return true
}

// sayWithoutStrays reports the first bytes of what is pending as text, without any control token at their start.
func (p *Parser) sayWithoutStrays(count int) {
	for _, piece := range p.prompt.format.strays {
		if strings.HasPrefix(p.pending[:count], piece) {
			count -= len(p.take(len(piece)))
		}
	}
	p.say(count)
}

// open returns the name and the arguments in an envelope.
func (e *envelope) open(text string) (name, arguments string) {
	var members map[string]json.RawMessage
	if json.Unmarshal([]byte(text), &members) != nil || json.Unmarshal(members[e.nameKey], &name) != nil {
		return "", ""
	}
	for _, key := range e.argumentKeys() {
		given := members[key]
		if given == nil || string(given) == "null" {
			continue
		}
		// Some models put the arguments into a string.
		var inner string
		if json.Unmarshal(given, &inner) == nil && json.Valid([]byte(inner)) {
			return name, trim(inner)
		}
		return name, string(given)
	}
	return name, "{}"
}

// afterCall looks for a further call, and otherwise passes over as much of the closing as is there.
func (p *Parser) afterCall() bool {
	if !p.skipSpace() {
		return false
	}
	m, f, s := p.find(p.call.nexts, p.pending)
	switch {
	case s == partial && !p.ended:
		return false
	case s == whole:
		p.beginCall(m, f)
		return true
	}
	// Words and brackets must come in their order, while a tag may be left out.
	left := p.call.closers[p.call.closed:]
	for i, atom := range left {
		if i > 0 && !isTag(atom) {
			continue
		}
		_, f, s := p.firstOf([]string{atom}, p.pending)
		if s == whole {
			p.take(f.length)
			p.call.closed += i + 1
			p.Done = i == len(left)-1 && atom == lastAtom(p.prompt.format.turnEnd)
		}
		if s != wrong {
			return s == whole
		}
	}
	p.step = p.atStart
	return true
}
