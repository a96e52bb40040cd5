package parse

import (
	"cmp"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
)

// The known parts of the turns that are rendered. No template holds these words, and the keys are in sorted order.
const (
	probeSystem, probeQuestion, probeResult = "zqsystem", "zqquestion", "zqresult"
	probeReasoning, probeContent            = "zqreasoning", "zqcontent"
	probeName, probeOtherName               = "zqtoola", "zqtoolb"
	probeID, probeOtherID                   = "zqcallida", "zqcallidb"
	probeKey, probeOtherKey                 = "zqkeya", "zqkeyb"
	probeValue, probeOtherValue             = "zqvaluea", "zqvalueb"
)

// prober renders known turns through a format's template, and fills in the format.
type prober struct {
	*Format
	tools []Tool
	// opening is what every rendering has between the question and the assistant's own text.
	opening string
	// trailer is what the template prints after the last turn, whatever that is.
	trailer string
	// ending is what follows content.
	ending string
	// runaway is set once the template has run past its limits, after which it is not run again.
	runaway bool
}

var (
	instruction = Message{Role: "system", Content: probeSystem}
	question    = Message{Role: "user", Content: probeQuestion}
)

func newProber(f *Format) *prober {
	text := object("type", "string", "description", "A text.")
	parameters := object(
		"type", "object", "properties", object(probeKey, text, probeOtherKey, text), "required", []any{probeKey})
	p := &prober{Format: f}
	p.tools = []Tool{NewTool(probeName, "A tool.", parameters), NewTool(probeOtherName, "A tool.", parameters)}
	p.learnDialect()
	return p
}

// render returns "" if the template refuses the messages.
func (p *prober) render(opens bool, thinking *bool, messages ...Message) string {
	if p.runaway {
		return ""
	}
	r := Request{Messages: messages, Tools: p.tools, Thinking: thinking, NoOpening: !opens, Now: time.Unix(0, 0)}
	text, err := p.template.Render(p.dialect.request(r))
	p.runaway = errors.Is(err, chat.ErrRunaway)
	return text
}

// afterQuestion renders the question and what follows it, with reasoning turned on, and returns that part.
func (p *prober) afterQuestion(messages ...Message) string {
	return after(p.render(false, new(true), append([]Message{question}, messages...)...), probeQuestion)
}

// spoken returns the text of an assistant's turn, as the model would write it.
func (p *prober) spoken(m Message) string {
	m.Role = "assistant"
	text := p.afterQuestion(m)
	return strings.TrimSuffix(text[len(commonStart(text, p.opening)):], p.trailer)
}

// after returns what follows the last occurrence of a marker, or "" if there is none.
func after(text, marker string) string {
	if at := strings.LastIndex(text, marker); at >= 0 {
		return text[at+len(marker):]
	}
	return ""
}

// between returns what stands after one marker and before the next occurrence of another.
func between(text, first, second string) (string, bool) {
	_, rest, hasFirst := strings.Cut(text, first)
	middle, _, hasSecond := strings.Cut(rest, second)
	return middle, hasFirst && hasSecond
}

func probeCall(arguments pyjson.Object) Call {
	return Call{ID: probeID, Name: probeName, Arguments: dump(arguments)}
}

// plainCall has two arguments that need no escapes.
var plainCall = probeCall(object(probeKey, probeValue, probeOtherKey, probeOtherValue))

// tryFlag sets a flag of the dialect, and leaves it set only if something then works that did not before.
func tryFlag(flag *bool, works func() bool) {
	if !works() {
		*flag = true
		*flag = works()
	}
}

// dumpedPart matches a part of the content that a template has printed as data, for want of knowing its type.
var dumpedPart = regexp.MustCompile(`["']thinking["']`)

// learnDialect finds what the template needs to be given, and what it shows of that.
func (p *prober) learnDialect() {
	d := &p.dialect
	shows := func(marker string, messages ...Message) func() bool {
		return func() bool { return strings.Contains(p.render(false, new(true), messages...), marker) }
	}
	tryFlag(&d.functionsVariable, shows(probeName, question))
	tryFlag(&d.toolsInSystem, shows(probeName, question))
	d.showsTools = shows(probeName, question)()
	if !shows(probeQuestion, question)() {
		p.tools = nil
	}
	d.dropsSystem = shows(probeQuestion, question)() && !shows(probeSystem, instruction, question)()
	p.learnSwitch()
	tryFlag(&d.emptyReasoning, shows(probeContent, question, Message{Role: "assistant", Content: probeContent}))

	calling := Message{Role: "assistant", Calls: []Call{plainCall}}
	tryFlag(&d.argumentsAsText, func() bool {
		// A template that prints the arguments as Python would was written for text.
		text := p.afterQuestion(calling)
		return strings.Contains(text, probeValue) && !strings.Contains(text, "{'"+probeKey)
	})
	tryFlag(&d.nameInID, func() bool { return strings.Contains(p.afterQuestion(calling), probeName) })
	long := Message{Role: "assistant", Calls: []Call{{ID: "call_" + probeID, Name: probeName, Arguments: "{}"}}}
	tryFlag(&d.shortIDs, shows(probeQuestion, question, long))

	reasoned := Message{Role: "assistant", Reasoning: probeReasoning, Content: probeContent}
	calling.Reasoning = probeReasoning
	tryFlag(&d.reasoningAsPart, func() bool {
		text := p.afterQuestion(reasoned) + p.afterQuestion(calling)
		return strings.Contains(text, probeReasoning) && !dumpedPart.MatchString(text)
	})
}

// learnSwitch finds the variable that turns reasoning on and off, if it is not enable_thinking.
func (p *prober) learnSwitch() {
	for _, candidate := range knownSwitches {
		p.dialect.thinking = candidate
		word, isWord := candidate.off.(string)
		if isWord && !strings.Contains(p.template.Source(), word) {
			continue
		}
		on, off := p.render(true, new(true), question), p.render(true, new(false), question)
		if on != off && on != "" && off != "" {
			return
		}
	}
	p.dialect.thinking = thinkingSwitch{}
}

// learnResults finds whether the template has a place for the results of calls.
func (p *prober) learnResults() {
	calling := Message{Role: "assistant", Calls: []Call{plainCall}}
	if p.dialect.calls != printed {
		calling = Message{Role: "assistant", Content: probeContent}
	}
	result := Message{Role: "tool", Content: probeResult, CallID: probeID, Name: probeName}
	knowsTools := p.dialect.calls == printed || p.dialect.showsTools
	p.dialect.printsResults = knowsTools && strings.Contains(p.afterQuestion(calling, result), probeResult)
	text := p.render(true, nil, instruction, question, calling, result)
	p.dialect.resultsDropSystem = strings.Contains(text, probeResult) && !strings.Contains(text, probeSystem)
}

// learnOpening finds what the renderings have in common before and after the assistant's own text.
func (p *prober) learnOpening() {
	prompt := after(p.render(true, new(true), question), probeQuestion)
	p.opening = prompt
	for _, text := range []string{
		after(p.render(true, new(false), question), probeQuestion),
		p.afterQuestion(Message{Role: "assistant", Content: probeContent}),
		p.afterQuestion(Message{Role: "assistant", Content: probeContent, Reasoning: probeReasoning}),
	} {
		// A rendering that has nothing in common has changed the question itself.
		p.opening = cmp.Or(commonStart(p.opening, text), p.opening)
	}
	// Some templates open the next turn unasked, or end with instructions.
	const longestEnding = 64
	unopened := p.afterQuestion()
	trailer := strings.TrimPrefix(trimLeft(unopened), firstAtom(unopened))
	if unopened == prompt || len(trailer) > longestEnding {
		p.trailer = trailer
	}
}

// learnTurn finds the markers of reasoning and of content. signs is where to look for well-known ones.
func (p *prober) learnTurn(signs string) {
	p.learnOpening()
	p.learnReasoning()
	for _, known := range knownReasoning {
		if p.reason.close == "" && strings.Contains(signs, known.close) {
			p.reason = block{known.open, known.close}
		}
		if known.contentEnd != "" && strings.Contains(signs, known.contentEnd) {
			p.contentEnds = append(p.contentEnds, known.contentEnd)
		}
	}
	lead, ending, ok := strings.Cut(p.spoken(Message{Content: probeContent}), probeContent)
	if ok {
		p.space, p.contentOpen = strings.TrimSuffix(lead, trimLeft(lead)), p.withoutMarkers(lead)
	}
	ending = trim(ending)
	if strings.HasPrefix(ending, "<") || strings.HasPrefix(ending, "[") {
		p.ending = ending
	}
	p.contentAfterReasoning = p.contentOpen
	opens := []string{p.contentOpen}
	for _, calls := range [][]Call{{plainCall}, nil} {
		text := p.spoken(Message{Reasoning: probeReasoning, Content: probeContent, Calls: calls})
		lead, ok := between(text, probeReasoning, probeContent)
		if ok && !strings.Contains(lead, probeName) {
			p.contentAfterReasoning = p.withoutMarkers(lead)
			opens = append(opens, p.contentAfterReasoning)
		}
	}
	lead, _, ok = strings.Cut(p.spoken(Message{Content: probeContent, Calls: []Call{plainCall}}), probeContent)
	if ok && !strings.Contains(lead, probeName) {
		opens = append(opens, p.withoutMarkers(lead))
	}
	if strings.Contains(p.contentOpen, harmonySign) {
		opens = append(opens, harmonyOpenings...)
	}
	p.contentOpens = distinct(opens)
}

func (p *prober) learnReasoning() {
	withContent := p.spoken(Message{Reasoning: probeReasoning, Content: probeContent})
	withCall := p.spoken(Message{Reasoning: probeReasoning, Calls: []Call{plainCall}})
	beforeContent, hasContent := between(withContent, probeReasoning, probeContent)
	beforeCall, hasCall := between(withCall, probeReasoning, probeName)
	text, closer := withContent, beforeContent
	switch {
	case hasContent && hasCall && trim(commonStart(beforeContent, beforeCall)) != "":
		closer = commonStart(beforeContent, beforeCall)
	case !hasContent && hasCall:
		text, closer = withCall, throughFirstTag(beforeCall)
	case !hasContent:
		return
	}
	// What opens content is no part of the marker, even if the template prints it before calls too.
	lead, _, _ := strings.Cut(p.spoken(Message{Content: probeContent}), probeContent)
	if shorter := strings.TrimSuffix(closer, lead); anyTag.MatchString(shorter) {
		closer = shorter
	}
	opener, _, _ := strings.Cut(text, probeReasoning)
	if trim(opener) == "" {
		// The prompt opens the reasoning, in words that the history may not repeat.
		opener = strings.TrimPrefix(after(p.render(true, new(true), question), probeQuestion), p.opening)
		opener = strings.TrimSuffix(opener, closer)
	}
	if trim(opener) == "" {
		opener = lastAtom(p.opening) + after(p.opening, lastAtom(p.opening)) + opener
	}
	if trim(closer) == "" || trim(opener) == "" {
		return
	}
	p.reason = block{trimLeft(opener), closer}
	for _, tag := range anyTag.FindAllString(closer, -1) {
		p.manyMessages = p.manyMessages || strings.Contains(p.opening, tag)
	}
}

// withoutMarkers removes empty reasoning, and any of some other markers, from the start of a text.
func (p *prober) withoutMarkers(text string, others ...string) string {
	patterns := distinct(append([]string{p.reason.open, p.reason.close}, others...))
	for length := -1; length != len(text); {
		length = len(text)
		for _, pattern := range patterns {
			text = trimLeft(text)
			if f, s := match(pattern, text+" ", nil); s == whole {
				text = text[min(f.length, len(text)):]
			}
		}
	}
	return trimLeft(text)
}
