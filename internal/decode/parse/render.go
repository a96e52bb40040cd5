package parse

import (
	"crypto/rand"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/text/chat"
)

// ErrToolChoice is Render's error for a forced call of a tool that is not on offer.
var ErrToolChoice = errors.New("it asks for a function that is not among the tools")

// Prompt is a rendered request, with all that is needed to read its answers.
type Prompt struct {
	Tokens []int32
	Text   string
	// Prefill is the content that the answer continues.
	Prefill string

	format  *Format
	reading reading
	reason  block
	// tools are those that may be called.
	tools   []Tool
	names   []string
	schemas map[string]schema

	oneCall, rawReasoning bool
	// forcesOne says that a grammar takes only one call.
	forcesOne bool
	// verbatim says that a grammar holds the content, so that no part of it may be dropped. exactSpace says
	// that this includes white space at its start.
	verbatim, exactSpace bool
	// begun is the text of the turn that the prompt already holds.
	begun string
	// inReasoning says that the prompt has opened the reasoning, and pastReasoning that it has closed it.
	inReasoning, pastReasoning bool
}

// ReasoningEnd returns the text that closes the reasoning, or "" if the model does not reason.
func (p *Prompt) ReasoningEnd() string { return p.reason.close }

func (p *Prompt) offer(tools []Tool) {
	p.tools, p.schemas = tools, map[string]schema{}
	for _, tool := range tools {
		p.names = append(p.names, tool.Name)
		p.schemas[tool.Name] = schema{tool.Parameters, tool.Parameters}
	}
}

// Render returns the prompt for a request. A history that the template refuses is reshaped until it is taken.
func (f *Format) Render(r Request) (*Prompt, error) {
	p := &Prompt{format: f, reason: f.reason, oneCall: r.OneCall, rawReasoning: r.RawReasoning}
	p.forcesOne = r.OneCall || r.Only != ""
	p.offer(callable(r))
	if r.MustCall && len(p.tools) == 0 {
		return nil, ErrToolChoice
	}
	if !r.MustCall {
		// Nothing else keeps the model from calling a tool that it sees.
		r.Tools = p.tools
	}
	if r.Now.IsZero() {
		r.Now = time.Now()
	}
	r.Messages = standardize(r.Messages)
	job := rendering{Format: f, Request: r, mark: rand.Text()}
	var err error
	if r.Prefill {
		err = job.continueTurn(p)
	} else {
		err = job.openTurn(p)
	}
	if err != nil {
		return nil, err
	}
	switch {
	case p.reason != f.reason && len(p.tools) > 0:
		p.reading = f.newReading(f.readers, p.reason)
	case p.reason != f.reason:
		p.reading = f.newReading(nil, p.reason)
	case len(p.tools) > 0:
		p.reading = f.withTools
	default:
		p.reading = f.withoutTools
	}
	return p, nil
}

// callable returns the tools that a request lets the model call.
func callable(r Request) (tools []Tool) {
	allowed := map[string]bool{}
	for _, name := range r.Allowed {
		allowed[name] = true
	}
	for _, tool := range r.Tools {
		if !r.NoCalls && (r.Only == "" || tool.Name == r.Only) && (r.Allowed == nil || allowed[tool.Name]) {
			tools = append(tools, tool)
		}
	}
	return tools
}

// rendering is one request on its way through a template.
type rendering struct {
	*Format
	Request
	// mark is a word that no client knows, for stand-ins within the messages.
	mark string
	// finish, if not nil, changes the end of the rendered text, which the client's tail then follows.
	finish func(string) string
	tail   string
}

// thinkTag matches a tag that opens reasoning, in a template that has one for each degree of effort.
var thinkTag = regexp.MustCompile(`<([\w|:]*think[\w:]*)>$`)

// openTurn renders the messages and the opening of the assistant's turn.
func (j *rendering) openTurn(p *Prompt) error {
	if err := j.render(p); err != nil {
		return err
	}
	end := trim(p.Text[max(0, len(p.Text)-maxMatch):])
	endsWith := func(marker string) bool { return trim(marker) != "" && strings.HasSuffix(end, trim(marker)) }
	p.pastReasoning = endsWith(p.reason.close)
	p.inReasoning = endsWith(p.reason.open) && !p.pastReasoning
	if tag := thinkTag.FindStringSubmatch(end); tag != nil && !p.inReasoning && !p.pastReasoning {
		p.reason, p.inReasoning = block{tag[0], "</" + tag[1] + ">"}, true
	}
	return nil
}

// continueTurn renders a history whose last message is unfinished, up to the end of that message's text.
func (j *rendering) continueTurn(p *Prompt) error {
	if len(j.Messages) == 0 || j.Messages[len(j.Messages)-1].Role != "assistant" {
		return errors.New("only a message of the assistant can be continued: end the messages with one")
	}
	last := &j.Messages[len(j.Messages)-1]
	if len(last.Calls) > 0 {
		return errors.New("a message with tool calls cannot be continued: add the results of the calls after it")
	}
	opener, closer := trim(j.reason.open), trim(j.reason.close)
	inner, opened := strings.CutPrefix(trimLeft(last.Content), opener)
	switch {
	case closer != "" && opened && !strings.Contains(inner, closer):
		return j.continueReasoning(p, trimLeft(inner))
	case closer != "" && last.Content == "" && last.Reasoning != "":
		return j.continueReasoning(p, last.Reasoning)
	case last.Content == "":
		j.Messages, j.NoOpening = j.Messages[:len(j.Messages)-1], false
		return j.openTurn(p)
	}
	return j.continueContent(p, last)
}

func (j *rendering) continueReasoning(p *Prompt, reasoning string) error {
	j.Messages, j.NoOpening, j.Thinking = j.Messages[:len(j.Messages)-1], false, new(true)
	j.tail, p.begun, p.inReasoning = reasoning, reasoning, true
	j.finish = func(text string) string {
		text = strings.TrimSuffix(text, trim(j.reason.close))
		if strings.HasSuffix(trim(text), trim(j.reason.open)) {
			return text
		}
		return text + j.reason.open
	}
	return j.render(p)
}

// continueContent lets the template print the message, as transformers does, and cuts off what follows its content.
func (j *rendering) continueContent(p *Prompt, last *Message) error {
	p.Prefill, p.begun, p.pastReasoning = last.Content, last.Content, true
	end, printed := "END"+j.mark, false
	last.Content += end
	j.NoOpening = true
	j.finish = func(text string) string {
		text, _, printed = strings.Cut(text, end)
		return text
	}
	if err := j.render(p); err != nil {
		return err
	}
	if !printed {
		return errors.New("the chat template does not print the last message, so it cannot be continued")
	}
	return nil
}

// render tries the history as it is, and then in ever plainer shapes. The error is that of the first.
func (j *rendering) render(p *Prompt) error {
	d := j.dialect
	messages, exact := j.recall()
	var first error
	attempt := func(shape func([]Message) []Message) bool {
		if exact != nil && j.attempt(p, d, shape, exact.messages, exact.swaps) == nil {
			return true
		}
		err := j.attempt(p, d, shape, messages, nil)
		if first == nil || errors.Is(err, chat.ErrTooLong) {
			first = err
		}
		return err == nil
	}
	for range 3 {
		for _, shape := range shapes {
			if attempt(shape) {
				return nil
			}
			if errors.Is(first, chat.ErrRunaway) || errors.Is(first, chat.ErrTooLong) {
				return first
			}
		}
		// Next the calls and their results are spelled out, and last the tools too.
		plainer := d
		plainer.calls, plainer.printsResults = notPrinted, false
		if plainer == d || !slices.ContainsFunc(messages, usesTools) {
			if !d.showsTools || len(j.Tools) == 0 {
				break
			}
			plainer.showsTools = false
		}
		d = plainer
	}
	return first
}

func usesTools(m Message) bool { return m.Role == "tool" || len(m.Calls) > 0 }

// shapes are the forms in which a history is tried.
var shapes = []func([]Message) []Message{
	func(m []Message) []Message { return m },
	func(m []Message) []Message { return alternate(nameResults(contentAsReasoning(m)), true) },
	func(m []Message) []Message { return userFirst(alternate(nameResults(contentAsReasoning(m)), false)) },
}

var errStandIn = errors.New("the template does not print the arguments as JSON")

// attempt renders the messages in one dialect and one shape. swaps, if not nil, replaces their stand-ins.
func (j *rendering) attempt(
	p *Prompt, d dialect, shape func([]Message) []Message, messages []Message, swaps *strings.Replacer,
) error {
	r := j.Request
	r.Messages = shape(j.suit(d, messages))
	if !d.showsTools {
		r.Tools = nil
	}
	request := d.request(r)
	request.Tail, request.MaxTokens = j.tail, j.MaxTokens
	request.Rewrite = func(text string) string {
		if swaps != nil {
			text = swaps.Replace(text)
		}
		text = strings.ReplaceAll(text, "OWN"+j.mark, "")
		if j.finish != nil {
			text = j.finish(text)
		}
		return text
	}
	var err error
	p.Text, p.Tokens, err = j.template.Prompt(request)
	if err == nil && swaps != nil && strings.Contains(p.Text, j.mark) {
		return errStandIn
	}
	return err
}

// suit rewrites whatever of a conversation the template is known to lose.
func (j *rendering) suit(d dialect, messages []Message) []Message {
	write := func(calls []Call) string { return j.calls.write(calls, j.own) }
	if d.calls != printed {
		messages = spellCalls(messages, write)
	}
	if d.callsAlone {
		messages = contentApart(messages)
	}
	if d.oneCall {
		messages = callsApart(messages)
	}
	if !d.printsResults {
		messages = spellResults(messages)
	}
	if !d.showsTools && len(j.Tools) > 0 {
		var offer strings.Builder
		offer.WriteString("You can call these functions:\n<tools>\n")
		for _, tool := range j.Tools {
			offer.WriteString(dump(tool.Definition) + "\n")
		}
		example := Call{ID: "call00000", Name: "its_name", Arguments: `{"a_parameter": "its value"}`}
		offer.WriteString("</tools>\nTo call one, answer like this:\n" + write([]Call{example}))
		messages = withInstruction(messages, offer.String())
	}
	drops := d.dropsSystem || d.resultsDropSystem && len(messages) > 0 && messages[len(messages)-1].Role == "tool"
	if drops && slices.ContainsFunc(messages, func(m Message) bool { return m.Role == "system" }) {
		messages = alternate(messages, false)
	}
	return messages
}

// own disguises the control tokens in markers that go into a message, where they would otherwise be kept as text.
func (j *rendering) own(text string) string {
	for _, span := range slices.Backward(j.template.Tokenizer().FindControl(text)) {
		at := span.Start + max(1, wholeCharacters(text[span.Start:span.End-1]))
		text = text[:at] + "OWN" + j.mark + text[at:]
	}
	return text
}
