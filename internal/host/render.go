package host

import (
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/pyjson"
)

// Claude Code's system prompt begins with a line for billing, with a value that changes in
// each request. It would leave no two prompts a common prefix.
var (
	billingLine  = regexp.MustCompile(`(?m)^x-anthropic-billing-header:.*\n*`)
	billingValue = regexp.MustCompile(`\bcch=\w+`)
)

// render returns a chat's prompt.
func (h *Host) render(m *loaded, r Request) ([]int32, error) {
	messages := slices.Clone(r.Messages)
	for i := range messages {
		if own := &messages[i]; own.Role == "system" || own.Role == "developer" {
			own.Role, own.Content = "system", billingValue.ReplaceAllString(billingLine.ReplaceAllString(own.Content, ""), "cch=0")
		}
	}
	request := chat.Request{AddGenerationPrompt: true, PlainContent: true, Variables: r.Variables}
	if r.Thinking != nil {
		request.Variables = append(slices.Clip(r.Variables), pyjson.Member{Key: "enable_thinking", Value: *r.Thinking})
	}
	for _, tool := range r.Tools {
		request.Tools = append(request.Tools, tool.Definition)
	}
	attempt := func(messages []Message) ([]int32, error) {
		request.Messages = templateMessages(messages)
		return m.template.Tokens(m.template.SpellOutTools(request))
	}
	tokens, err := attempt(messages)
	if err != nil && !errors.Is(err, chat.ErrRunaway) {
		for _, keepFirst := range []bool{true, false} {
			if plainer, failure := attempt(alternate(messages, keepFirst)); failure == nil {
				messages, tokens, err = alternate(messages, keepFirst), plainer, nil
				break
			}
		}
	}
	// A template that does not print the arguments as JSON leaves a stand-in unreplaced.
	if marked, replay := h.calls.standIns(messages, m.language.Tokenizer); err == nil && replay != nil {
		request.Rewrite = replay.rewrite
		if exact, err := attempt(marked); err == nil && !replay.failed {
			return exact, nil
		}
	}
	return tokens, err
}

// alternate suits a template that wants users and assistants by turns, and at most one
// system message, at the start.
func alternate(messages []Message, keepFirst bool) (turns []Message) {
	for _, m := range messages {
		last := len(turns) - 1
		if m.Role == "system" && (!keepFirst || last >= 0 && turns[last].Role != "system") {
			m.Role = "user"
		}
		if last >= 0 && turns[last].Role == m.Role && m.Role != "tool" && turns[last].Calls == nil {
			turns[last].Content, turns[last].Calls = turns[last].Content+"\n\n"+m.Content, m.Calls
		} else {
			turns = append(turns, m)
		}
	}
	return turns
}

// arguments returns them as templates expect: parsed.
func (c Call) arguments() any {
	if parsed, err := pyjson.Parse([]byte(c.Arguments)); err == nil {
		return parsed
	} else if strings.TrimSpace(c.Arguments) == "" {
		return pyjson.Object{}
	}
	return c.Arguments
}

func (c Call) function() pyjson.Object {
	return pyjson.Object{{Key: "name", Value: c.Name}, {Key: "arguments", Value: c.arguments()}}
}

func templateMessages(messages []Message) (converted []chat.Message) {
	for _, m := range messages {
		raw := pyjson.Object{{Key: "role", Value: m.Role}, {Key: "content", Value: m.Content}}
		for _, member := range []pyjson.Member{{Key: "name", Value: m.Name}, {Key: "tool_call_id", Value: m.CallID}, {Key: "reasoning_content", Value: m.Reasoning}} {
			if member.Value != "" {
				raw = append(raw, member)
			}
		}
		var calls []any
		for _, call := range m.Calls {
			calls = append(calls, pyjson.Object{{Key: "id", Value: call.ID}, {Key: "type", Value: "function"}, {Key: "function", Value: call.function()}})
		}
		if calls != nil {
			raw = append(raw, pyjson.Member{Key: "tool_calls", Value: calls})
		}
		converted = append(converted, chat.Message{Role: m.Role, Content: m.Content, Raw: raw})
	}
	return converted
}
