package answer

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/pyjson"
)

// Syntax is a way to write tool calls.
type Syntax int

// The syntaxes.
const (
	Hermes       Syntax = iota // <tool_call>{"name": N, "arguments": A}</tool_call>, which Qwen has too
	Llama                      // {"name": N, "parameters": A} at the start, or after <|python_tag|>
	Mistral                    // [TOOL_CALLS][{"name": N, "arguments": A}, ...]
	MistralNamed               // [TOOL_CALLS]N[ARGS]A
)

const (
	hermesStart, hermesEnd = "<tool_call>", "</tool_call>"
	pythonTag              = "<|python_tag|>"
	mistralStart           = "[TOOL_CALLS]"
	mistralID, mistralArgs = "[CALL_ID]", "[ARGS]"
)

// Markers are the texts that the parser must see, even where they are control tokens.
var Markers = []string{ThinkStart, ThinkEnd, hermesStart, hermesEnd, pythonTag, mistralStart, mistralID, mistralArgs}

// SyntaxOf tells by a chat template's source.
func SyntaxOf(template string) Syntax {
	switch {
	case strings.Contains(template, mistralArgs):
		return MistralNamed
	case strings.Contains(template, mistralStart):
		return Mistral
	case strings.Contains(template, "ipython") && !strings.Contains(template, hermesStart):
		return Llama
	}
	return Hermes
}

func (s Syntax) marker() string {
	return [...]string{hermesStart, pythonTag, mistralStart, mistralStart}[s]
}

type status int

const (
	whole status = iota
	partial
	wrong
)

// cutValue parts the JSON object or list at the start of a text from the rest.
func cutValue(text string) (value, rest string, s status) {
	text = strings.TrimLeft(text, blank)
	if text != "" && text[0] != '{' && text[0] != '[' {
		return "", "", wrong
	}
	var raw json.RawMessage
	switch err := json.NewDecoder(strings.NewReader(text)).Decode(&raw); {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return "", "", partial
	case err != nil:
		return "", "", wrong
	}
	return string(raw), text[len(raw):], whole
}

// parse reads the calls that follow a marker.
func (p *Parser) parse(text string, end bool) (calls []Call, rest string, s status) {
	name := ""
	if start := strings.TrimLeft(text, blank); p.Syntax >= Mistral && start != "" && start[0] != '[' {
		var found bool
		if name, text, found = strings.Cut(start, mistralArgs); !found {
			return nil, "", partial
		}
		name, _, _ = strings.Cut(name, mistralID)
	}
	value, rest, s := cutValue(text)
	if s != whole {
		return nil, "", s
	}
	items := []json.RawMessage{json.RawMessage(value)}
	if name != "" {
		items, calls = nil, []Call{{Name: strings.TrimSpace(name), Arguments: value}}
	} else if value[0] == '[' {
		_ = json.Unmarshal([]byte(value), &items) // it is a list
	}
	for _, item := range items {
		calls = append(calls, readCall(item))
	}
	if calls == nil || slices.ContainsFunc(calls, func(c Call) bool { return !slices.Contains(p.Tools, c.Name) || c.Arguments[0] != '{' }) {
		return nil, "", wrong
	}
	closing, after := [...]string{Hermes: hermesEnd, Llama: ";", MistralNamed: ""}[p.Syntax], strings.TrimLeft(rest, blank)
	if !end && len(after) < len(closing) && strings.HasPrefix(closing, after) {
		return nil, "", partial
	}
	return calls, strings.TrimPrefix(after, closing), whole
}

func readCall(item json.RawMessage) Call {
	var fields struct {
		Name                  string
		Arguments, Parameters json.RawMessage
	}
	_ = json.Unmarshal(item, &fields) // without a name it is no call
	call := Call{Name: fields.Name, Arguments: "{}", Text: string(item)}
	for _, given := range []json.RawMessage{fields.Parameters, fields.Arguments} {
		var inner string
		if json.Unmarshal(given, &inner) == nil && json.Valid([]byte(inner)) { // some models quote them
			given = []byte(strings.TrimSpace(inner))
		}
		if len(given) > 0 && string(given) != "null" {
			call.Arguments = string(given)
		}
	}
	return call
}

// longNumber matches those whose last digits a float would lose.
var longNumber = regexp.MustCompile(`\d{16,}`)

// Meaning is the same for all spellings of a call, and "" if its arguments are no JSON.
func (c Call) Meaning() string {
	var value any
	if json.Unmarshal([]byte(c.Arguments), &value) != nil {
		return ""
	}
	canonical, _ := json.Marshal([]any{c.Name, value, longNumber.FindAllString(c.Arguments, -1)}) // it was parsed
	return fmt.Sprintf("%x", sha256.Sum256(canonical))
}

// Tool is a function on offer.
type Tool struct {
	Name string
	// Parameters is a JSON Schema. If Strict, all of it must be held.
	Parameters any
	Strict     bool
}

// Calls takes one call of any of some tools, or if parallel up to a few.
func (s Syntax) Calls(b *grammar.Builder, tools []Tool, parallel bool) grammar.Place {
	const mostCalls = 4
	form := [...]struct{ first, before, key, after, between, last string }{
		Hermes:       {"", hermesStart + "\n", "arguments", "}\n" + hermesEnd, "\n", ""},
		Llama:        {"", "", "parameters", "}", "; ", ""},
		Mistral:      {mistralStart + "[", "", "arguments", "}", ", ", "]"},
		MistralNamed: {"", mistralStart, "", "", "", ""},
	}[s]
	call := b.Once(func(next grammar.Place) grammar.Place {
		var choices []grammar.Place
		for _, tool := range tools {
			head := tool.Name + mistralArgs
			if quoted, _ := pyjson.Dump(tool.Name, pyjson.Style{}); form.key != "" { // any string can be written
				head = `{"name": ` + quoted + `, "` + form.key + `": `
			}
			schema, _ := tool.Parameters.(pyjson.Object)
			schema = slices.Concat(pyjson.Object{{Key: "type", Value: "object"}}, schema, pyjson.Object{{Key: "properties", Value: pyjson.Object{}}})
			choices = append(choices, b.Text(form.before+head, b.Value(schema, tool.Strict, b.Text(form.after, next))))
		}
		return b.Either(choices...)
	})
	more := 0
	if parallel {
		more = mostCalls - 1
	}
	later := func(next grammar.Place) grammar.Place { return b.Text(form.between, call(next)) }
	return b.Text(form.first, call(b.Repeat(0, more, later, b.Text(form.last, grammar.End))))
}

// AfterReasoning takes any block of reasoning that the options allow, and then goes on to a place.
func (o Options) AfterReasoning(b *grammar.Builder, next grammar.Place) grammar.Place {
	block := b.Until(ThinkEnd, b.Space(next))
	switch {
	case o.Thinking:
		return block
	case o.Reasons:
		return b.Either(next, b.Text(ThinkStart, block))
	}
	return next
}
