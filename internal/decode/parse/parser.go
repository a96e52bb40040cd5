package parse

import (
	"slices"
	"strings"
)

// Part is a piece of an answer. It has one of its fields set.
//
// A call is one part with Begin, then parts with Arguments, and then one with Call, with no other part among them.
type Part struct {
	Reasoning, Content string
	// Begin has the ID and the Name of a call.
	Begin *Call
	// Arguments is the next piece of that call's arguments.
	Arguments string
	// Call is the whole call. If the text ended within it, its arguments are no valid JSON.
	Call *Call
}

// Parser takes one answer apart as it comes. How the text is cut into pieces does not change the result, and the
// time is linear in the text's length.
type Parser struct {
	// Stopped is the stop string that has ended the text, if one has.
	Stopped string
	// Done says that the turn is over, and that further text is ignored.
	Done bool
	// Calls is how many calls have been read to their end.
	Calls int

	prompt *Prompt // nil if the text is no turn of a chat
	stop   []string

	unstopped string // may be the start of a stop string
	pending   string // is not yet told apart
	ended     bool   // nothing follows pending
	parts     []Part

	// step reads the start of pending, and reports whether it can go on without more text.
	step func() bool
	// offset is where pending begins in the turn. The first given bytes of a turn are the prefill.
	offset, given int
	space         []byte // white space that is dropped if a marker follows
	reasoning     bool
	marked        bool            // there has been a marker
	spoken        bool            // there has been content
	draft         strings.Builder // the reasoning from its first call on
	reported      int             // how much of the draft has been reported as reasoning
	call          callState
	// skipped is the white space since the last marker, of which the template itself prints lead.
	skipped []byte
	lead    string
}

// NewParser returns a Parser for plain text, which is all content up to a stop string.
func NewParser(stop []string) *Parser {
	p := &Parser{stop: stop}
	p.step = func() bool {
		p.say(len(p.pending))
		return false
	}
	return p
}

// NewParser returns a Parser for an answer to the prompt.
func (prompt *Prompt) NewParser(stop []string) *Parser {
	p := &Parser{prompt: prompt, stop: stop, pending: prompt.begun, given: len(prompt.begun)}
	p.step = p.atStart
	if !prompt.pastReasoning {
		p.lead = prompt.format.space
	}
	if prompt.verbatim && prompt.Prefill != "" {
		p.pending, p.step = "", p.inVerbatimContent
	}
	if prompt.inReasoning {
		p.reasoning, p.step = true, p.afterSpace(p.inReasoning)
		if prompt.rawReasoning && prompt.begun == "" {
			p.parts = append(p.parts, Part{Content: prompt.reason.open})
		}
	}
	p.run()
	return p
}

// Reasoning reports whether the text so far ends within reasoning.
func (p *Parser) Reasoning() bool { return p.reasoning }

// Push takes the next bytes, and returns the parts that are now certain.
func (p *Parser) Push(text string) []Part { return p.read(text, false) }

// End returns the rest.
func (p *Parser) End() []Part { return p.read("", true) }

func (p *Parser) read(text string, end bool) []Part {
	if !p.ended {
		text = p.untilStop(text, end)
		p.pending += text
		p.ended = end || p.Stopped != ""
		p.run()
		if p.ended {
			p.readDraft()
			p.reportOwnSpace()
		}
	}
	parts := p.parts
	p.parts = nil
	return parts
}

func (p *Parser) run() {
	for going := true; going && !p.Done; {
		going = p.step()
	}
	if p.Done {
		p.pending = ""
	}
}

// take removes the first bytes of what is pending.
func (p *Parser) take(count int) string {
	text := p.pending[:count]
	p.pending, p.offset = p.pending[count:], p.offset+count
	return text
}

// skipSpace drops white space, and reports whether anything is left.
func (p *Parser) skipSpace() bool {
	space := p.take(len(p.pending) - len(trimLeft(p.pending)))
	if p.prompt.exactSpace {
		p.skipped = append(p.skipped, space...)
	}
	return p.pending != ""
}

// afterSpace returns a step that drops white space, and then goes on to another.
func (p *Parser) afterSpace(next func() bool) func() bool {
	return func() bool {
		if p.prompt.rawReasoning || p.skipSpace() {
			p.step = next
			return true
		}
		return false
	}
}

// say reports the first bytes of what is pending as reasoning or content, but for white space at their end that a
// marker may yet follow.
func (p *Parser) say(count int) {
	old := min(count, max(0, p.given-p.offset))
	p.spoken = p.spoken || !p.reasoning && trim(p.pending[:count]) != ""
	text := p.take(count)[old:]
	solid := text
	if p.prompt != nil && p.phase().trims {
		solid = strings.TrimRight(text, blank)
	}
	if solid != "" {
		p.report(string(p.space) + solid)
		p.space = p.space[:0]
	}
	p.space = append(p.space, text[len(solid):]...)
}

func (p *Parser) report(text string) {
	switch {
	case text == "":
	case p.reasoning && !p.prompt.rawReasoning:
		p.parts = append(p.parts, Part{Reasoning: text})
	default:
		p.parts = append(p.parts, Part{Content: text})
	}
}

func (p *Parser) phase() *markers {
	if p.reasoning {
		return p.prompt.reading.reasoning
	}
	return p.prompt.reading.content
}

// find returns the first of some markers that the text begins with. Once the text has ended, the result is partial
// only for a marker that was cut off after its first tag.
func (p *Parser) find(m *markers, text string) (marker, found, status) {
	result := wrong
	for _, own := range m.list {
		f, s := match(own.pattern, text, p.prompt.names)
		switch {
		case s == whole:
			return own, f, whole
		case s == partial && !p.ended:
			return own, f, partial
		case s == partial && isCutOff(own, text):
			result = partial
		}
	}
	return marker{}, found{}, result
}

func isCutOff(m marker, text string) bool {
	tag := firstAtom(m.pattern)
	rest, begun := strings.CutPrefix(text, tag)
	return begun && isTag(tag) && (m.reader == nil || trim(rest) != "")
}

// atStart is the step at the start of a message, where reasoning, content or calls may begin.
func (p *Parser) atStart() bool {
	if p.prompt.rawReasoning && p.marked && p.Calls == 0 {
		p.say(len(p.pending) - len(trimLeft(p.pending)))
	}
	if !p.skipSpace() {
		return false
	}
	m, f, s := p.find(p.prompt.reading.start, p.pending)
	switch s {
	case whole:
		p.follow(m, f)
	case wrong:
		p.step = p.inContent
	}
	return s != partial
}

// inVerbatimContent passes on content that a grammar holds.
func (p *Parser) inVerbatimContent() bool {
	p.reportOwnSpace()
	p.spoken = true
	p.report(p.take(len(p.pending)))
	return false
}

// reportOwnSpace reports the white space with which such content begins.
func (p *Parser) reportOwnSpace() {
	if !p.reasoning && p.call.callReader == nil {
		p.report(strings.TrimPrefix(string(p.skipped), p.lead))
	}
	p.skipped = nil
}

func (p *Parser) inContent() bool {
	if p.prompt.verbatim && p.Calls == 0 {
		p.step = p.inVerbatimContent
		return true
	}
	going := p.scan()
	if !going && p.ended && p.pending == "" {
		p.report(string(p.space))
	}
	return going
}

func (p *Parser) inReasoning() bool { return p.scan() }

// scan reports text up to the next marker, and follows that.
func (p *Parser) scan() bool {
	phase := p.phase()
	for at := range len(p.pending) {
		if !phase.starts[p.pending[at]] {
			continue
		}
		m, f, s := p.find(phase, p.pending[at:])
		if s == wrong {
			continue
		}
		p.say(at)
		if s == whole {
			p.follow(m, f)
		}
		return s == whole
	}
	p.say(len(p.pending))
	return false
}

// follow acts on the marker that pending begins with.
func (p *Parser) follow(m marker, f found) {
	p.marked = true
	p.skipped, p.lead = nil, endingSpace(m.pattern)
	switch {
	case m.meaning == stray:
		p.take(f.length)
		return
	case m.reader != nil && p.reasoning && !m.leaves:
		p.step = p.inDraft
		return
	case m.reader != nil:
		p.reasoning = false
		p.beginCall(m, f)
		return
	}
	isReasoning := m.meaning == opensReasoning || m.meaning == closesReasoning
	p.reasoning = isReasoning
	if isReasoning && p.prompt.rawReasoning {
		p.say(f.length)
	} else {
		p.take(f.length)
		p.space = p.space[:0]
	}
	p.reasoning, p.Done = m.meaning == opensReasoning, m.meaning == endsTurn
	switch m.meaning {
	case opensReasoning:
		p.step = p.afterSpace(p.inReasoning)
	case opensContent:
		p.step = p.afterSpace(p.atStartOfContent)
	default:
		p.step = p.atStart
	}
}

// atStartOfContent follows a marker that opens content. The content may be empty, with a call right after it.
func (p *Parser) atStartOfContent() bool {
	m, f, s := p.find(p.prompt.reading.start, p.pending)
	switch {
	case s == partial:
		return false
	case s == whole && (m.reader != nil || m.meaning == opensReasoning):
		p.follow(m, f)
	default:
		p.step = p.inContent
	}
	return true
}

// inDraft holds back reasoning from a call on. It is only a draft if the reasoning is closed, but some models never
// close it.
func (p *Parser) inDraft() bool {
	closer := trimLeft(p.prompt.reason.close)
	at, s := p.search([]string{closer}, closer[:1])
	p.draft.WriteString(p.take(at))
	if s != whole {
		return false
	}
	if drafted := strings.TrimRight(p.draft.String()[p.reported:], blank); drafted != "" {
		p.report(string(p.space) + drafted)
	}
	p.reported, p.space = p.draft.Len(), p.space[:0]
	// The marker is not looked for again, since a call may begin with the same text, and would lead back here.
	_, f, _ := p.firstOf([]string{closer}, p.pending)
	p.follow(marker{pattern: closer, meaning: closesReasoning}, f)
	return true
}

// search returns where in pending one of the patterns, which begin with one of some bytes, may first begin.
func (p *Parser) search(patterns []string, starts string) (int, status) {
	for at := range len(p.pending) {
		if strings.IndexByte(starts, p.pending[at]) < 0 {
			continue
		}
		_, _, s := p.firstOf(patterns, p.pending[at:])
		if s != wrong {
			return at, s
		}
	}
	return len(p.pending), wrong
}

// firstOf returns the index of the first pattern that a text begins with. It is never partial once the text has ended.
func (p *Parser) firstOf(patterns []string, text string) (int, found, status) {
	for i, pattern := range patterns {
		f, s := match(pattern, text, p.prompt.names)
		if s == whole || s == partial && !p.ended {
			return i, f, s
		}
	}
	return 0, found{}, wrong
}

// readDraft takes the calls of an answer that has nothing but reasoning from that reasoning.
func (p *Parser) readDraft() {
	if p.draft.Len() == 0 {
		return
	}
	before, isAll := len(p.parts), p.call.callReader == nil && !p.spoken
	space := string(p.space)
	if isAll {
		p.pending, p.space, p.reasoning, p.Done, p.step = p.draft.String(), nil, false, false, p.atStart
		p.run()
	}
	if !isAll || p.Calls == 0 {
		p.parts = p.parts[:before]
		if p.reported < p.draft.Len() {
			p.reasoning = true
			p.report(space + strings.TrimRight(p.draft.String()[p.reported:], blank))
		}
		return
	}
	if p.reported > 0 {
		// The text around the calls has been reported as reasoning.
		calls := slices.DeleteFunc(p.parts[before:], func(part Part) bool { return part.Content+part.Reasoning != "" })
		p.parts = p.parts[:before+len(calls)]
	}
}
