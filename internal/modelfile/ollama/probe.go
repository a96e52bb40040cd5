package ollama

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/parse"
)

// part is a piece of a conversation that has text of its own, or one of its two ends.
type part string

const (
	start     part = "start"
	user      part = "user"
	assistant part = "assistant"
	thinking  part = "thinking"
	call      part = "call"
	result    part = "tool"
	end       part = "end"
)

// setting is what the text between two parts may depend on.
type setting struct {
	// unthinking says that the client has turned reasoning off, and recent that no later message is the user's.
	unthinking, tools, system, recent bool
}

// A probe's stand-ins all begin with "zq", so any that is left in a fragment shows.
const (
	parametersJSON = `{"type":"object","properties":{"zqkey":{"type":"string","description":"zqhint"}},` +
		`"required":["zqkey"]}`
	systemMark = "zqsystem"
)

var (
	anyMark = regexp.MustCompile(`zq(text|key|hint|value|tool|about|call|system)`)
	callID  = regexp.MustCompile(`call\d{5}`)
	// pythonTool is a definition that a template prints as Python's dict, which Ollama can only give as JSON.
	pythonTool = regexp.MustCompile(`\{'type': 'function', .*?\]\}\}\}`)
)

// looseJSON matches some compact JSON with any white space, and with either kind of quotes.
func looseJSON(compact string) string {
	tokens := regexp.MustCompile(`"[^"]*"|.`).FindAllString(compact, -1)
	for i, token := range tokens {
		tokens[i] = strings.ReplaceAll(regexp.QuoteMeta(token), `"`, `["']`)
	}
	return strings.Join(tokens, `\s*`)
}

func argumentsJSON(index int) string { return fmt.Sprintf(`{"zqkey":"zqvalue%d"}`, index) }

var toolBlanks = []blank{
	{regexp.MustCompile(looseJSON(parametersJSON)), "{{ json .Function.Parameters }}"},
	{regexp.MustCompile(`"zqabout"`), "{{ json .Function.Description }}"},
	{regexp.MustCompile(`zqabout`), "{{ .Function.Description }}"},
	{regexp.MustCompile(`zqtool\d`), "{{ .Function.Name }}"},
}

var jointBlanks = append([]blank{
	{regexp.MustCompile(systemMark), "{{ $.System }}"},
	{regexp.MustCompile(`zqcall\d+`), "{{ $name }}"},
}, toolBlanks...)

// prober renders conversations of stand-ins as zq's own server would, and reads the template off them.
type prober struct {
	format *parse.Format
	// bos is the text that Ollama puts before a prompt itself.
	bos string
	now time.Time
	// dates are the blanks for now.
	dates []blank
	// reasons says that the model has markers for its reasoning.
	reasons bool
}

func messagesOf(parts []part, system bool) (messages []parse.Message) {
	if system {
		messages = append(messages, parse.Message{Role: "system", Content: systemMark})
	}
	for i, p := range parts {
		text := fmt.Sprintf("zqtext%d", i)
		if p == user || p == result {
			messages = append(messages, parse.Message{Role: string(p), Content: text})
			continue
		}
		if len(messages) == 0 || messages[len(messages)-1].Role != string(assistant) {
			messages = append(messages, parse.Message{Role: string(assistant)})
		}
		switch turn := &messages[len(messages)-1]; p {
		case thinking:
			turn.Reasoning = text
		case call:
			turn.Calls = append(turn.Calls, parse.Call{Name: fmt.Sprintf("zqcall%d", i), Arguments: argumentsJSON(i)})
		default:
			turn.Content = text
		}
	}
	return messages
}

// render returns the prompt, or "" if the template refuses the conversation.
func (p *prober) render(parts []part, s setting, tools int) string {
	request := parse.Request{Messages: messagesOf(parts, s.system), Now: p.now}
	if p.reasons {
		request.Thinking = new(!s.unthinking)
	}
	parameters, _ := pyjson.Parse([]byte(parametersJSON)) // it is a constant
	for i := 0; s.tools && i < tools; i++ {
		request.Tools = append(request.Tools, parse.NewTool(fmt.Sprintf("zqtool%d", i), "zqabout", parameters))
	}
	rendered, err := p.format.Render(request)
	if err != nil {
		return ""
	}
	text := callID.ReplaceAllString(strings.TrimPrefix(rendered.Text, p.bos), "call00000")
	return pythonTool.ReplaceAllStringFunc(text, strings.NewReplacer("'", `"`).Replace)
}

// locate returns where a conversation's part lies in its prompt, or nil.
func locate(prompt string, parts []part, index int) []int {
	find := func(pattern string) []int { return regexp.MustCompile(pattern).FindStringIndex(prompt) }
	switch {
	case index < 0:
		return []int{0, 0}
	case index == len(parts):
		return []int{len(prompt), len(prompt)}
	case parts[index] == result: // some templates print it as JSON
		return find(fmt.Sprintf(`"zqtext%d"|zqtext%[1]d`, index))
	case parts[index] != call:
		return find(fmt.Sprintf(`zqtext%d`, index))
	}
	name, arguments := find(fmt.Sprintf(`zqcall%d`, index)), find(looseJSON(argumentsJSON(index)))
	if name == nil || arguments == nil {
		return nil
	}
	return []int{min(name[0], arguments[0]), max(name[1], arguments[1])}
}

// around returns a short conversation in which one part follows another, and the place of the second.
func around(before, after part, recent bool) (parts []part, index int) {
	parts = map[part][]part{
		user: {user}, assistant: {user, assistant}, thinking: {user, thinking},
		call: {user, call}, result: {user, call, result},
	}[before]
	if before == result && after == result {
		parts = []part{user, call, call, result}
	}
	index = len(parts)
	if after == end {
		return parts, index
	}
	parts = append(parts, after)
	last := func() part { return parts[len(parts)-1] }
	if recent && (after == thinking || after == assistant) {
		parts = append(parts, call)
	}
	if last() == call {
		parts = append(parts, result)
		if before == call {
			parts = append(parts, result)
		}
	}
	if !recent && last() != assistant {
		parts = append(parts, assistant)
	}
	if !recent {
		parts = append(parts, user)
	}
	return parts, index
}

// joint returns the text between two parts. It is not ok if a Go template cannot say it.
func (p *prober) joint(before, after part, s setting) (f fragment, ok bool) {
	parts, index := around(before, after, s.recent)
	between := func(tools int) (fragment, bool) {
		prompt := p.render(parts, s, tools)
		left, right := locate(prompt, parts, index-1), locate(prompt, parts, index)
		if prompt == "" || left == nil || right == nil || left[1] > right[0] {
			return nil, false
		}
		f := fill(prompt[left[1]:right[0]], slices.Concat(jointBlanks, p.dates))
		return f, !anyMark.MatchString(f.String())
	}
	one, ok := between(1)
	if !ok || !slices.ContainsFunc(one, isOfTool) {
		return one, ok
	}
	two, _ := between(2)
	return loopOverTools(one, two)
}

func isOfTool(u unit) bool { return u.isAction && strings.Contains(u.text, ".Function.") }

// loopOverTools compares a fragment with one tool and with two. What the second has between them is the separator.
func loopOverTools(one, two fragment) (fragment, bool) {
	first, last := slices.IndexFunc(one, isOfTool), len(one)
	for !isOfTool(one[last-1]) {
		last--
	}
	extra := len(two) - len(one) - (last - first)
	if extra < 0 {
		return nil, false
	}
	separator := two[last : last+extra]
	if !slices.Equal(two, slices.Concat(one[:last], separator, one[first:])) {
		return nil, false
	}
	body := slices.Concat(choose("$n", separator, nil), one[first:last])
	loop := "{{ range $n, $_ := $.Tools }}" + body.String() + "{{ end }}"
	return slices.Concat(one[:first], action(loop), one[last:]), true
}

// body returns how a call or its result is written, or nil.
func (p *prober) body(of part) fragment {
	parts := []part{user, call, result}
	prompt := p.render(parts, setting{tools: true}, 1)
	span := locate(prompt, parts, slices.Index(parts, of))
	if span == nil {
		return nil
	}
	return fill(prompt[span[0]:span[1]], []blank{
		{regexp.MustCompile(looseJSON(argumentsJSON(1))), "{{ json .Function.Arguments }}"},
		{regexp.MustCompile(`zqcall1`), "{{ .Function.Name }}"},
		{regexp.MustCompile(`"zqtext2"`), "{{ json .Content }}"},
		{regexp.MustCompile(`zqtext2`), "{{ .Content }}"},
	})
}
