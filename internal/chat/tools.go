package chat

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/pyjson"
)

func dump(value any) string {
	text, _ := pyjson.Dump(value, pyjson.Style{}) // it is of the kinds that were parsed
	return text
}

// SpellOutTools returns the request with its tools, calls and results in the messages' text, in
// Hermes's syntax, if the template knows no tools.
func (t *Template) SpellOutTools(r Request) Request {
	if strings.Contains(t.source, "tools") {
		return r
	}
	r.Messages = slices.Clone(r.Messages)
	for i, m := range r.Messages {
		calls, _ := m.Raw.Get("tool_calls").([]any)
		for _, item := range calls {
			call, _ := item.(pyjson.Object)
			m = Message{Role: m.Role, Content: strings.TrimLeft(m.Content+"\n<tool_call>\n"+dump(call.Get("function"))+"\n</tool_call>", "\n")}
		}
		if m.Role == "tool" {
			m = Message{Role: "user", Content: "<tool_response>\n" + m.Content + "\n</tool_response>"}
		}
		r.Messages[i] = m
	}
	if len(r.Tools) == 0 {
		return r
	}
	offer := "You can call these functions:\n<tools>\n"
	for _, tool := range r.Tools {
		offer += dump(tool) + "\n"
	}
	offer += "</tools>\nTo call one, answer like this:\n<tool_call>\n" + `{"name": "its name", "arguments": {"a parameter": "its value"}}` + "\n</tool_call>"
	if r.Tools = nil; len(r.Messages) > 0 && r.Messages[0].Role == "system" {
		offer, r.Messages = r.Messages[0].Content+"\n\n"+offer, r.Messages[1:]
	}
	r.Messages = slices.Insert(r.Messages, 0, Message{Role: "system", Content: offer})
	return r
}
