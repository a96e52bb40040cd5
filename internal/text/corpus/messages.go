package corpus

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
)

// roles gives the role that templates know for each folded name of it. Any other role stays as
// it is written, because some templates have roles of their own.
var roles = map[string]string{
	"system": "system", "developer": "developer", "user": "user", "assistant": "assistant", "tool": "tool",
	"human": "user", "prompter": "user",
	"gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant",
	"bot": "assistant", "ai": "assistant", "model": "assistant",
	"functioncall": callRole, "toolcall": callRole, "functionresponse": "tool", "toolresponse": "tool",
}

// callRole is ShareGPT's for a turn of the assistant whose text is a call in JSON.
const callRole = "function_call"

var (
	contentKeys   = []string{"content", "value", "text", "parts", "message"}
	reasoningKeys = []string{"reasoning_content", "thinking", "reasoning"}
)

func turn(role, content string) pyjson.Object {
	return pyjson.Object{{Key: "role", Value: role}, {Key: "content", Value: content}}
}

func roleOf(turn pyjson.Object) string {
	role, _ := turn.Get("role").(string)
	return role
}

// parseMessages returns at least one message, each in the form that templates expect: a "role",
// a string of "content", and "tool_calls" whose arguments are objects.
func parseMessages(key string, value any) ([]pyjson.Object, error) {
	list, _ := value.([]any)
	if len(list) == 0 {
		return nil, fmt.Errorf("%q must be a list of at least one message", key)
	}
	turns := make([]pyjson.Object, len(list))
	for i, item := range list {
		object, ok := Unquote(item).(pyjson.Object)
		if !ok {
			return nil, fmt.Errorf(`message %d must be an object with a "role" and "content"`, i+1)
		}
		var err error
		turns[i], err = parseMessage(NewFields(object))
		if err != nil {
			return nil, fmt.Errorf("message %d: %w", i+1, err)
		}
	}
	return turns, nil
}

func parseMessage(m *Fields) (pyjson.Object, error) {
	role, err := parseRole(m)
	if err != nil {
		return nil, err
	}
	content, hasContent, err := parseContent(m, role)
	if err != nil {
		return nil, err
	}
	calls, err := optionalList("tool_calls", m.Take("tool_calls"))
	if err != nil {
		return nil, err
	}
	if call := m.Take("function_call"); call != nil && call != "" {
		calls = append(calls, call)
	}
	if role == callRole {
		several, ok := Unquote(content).([]any)
		if !ok {
			several = []any{content}
		}
		calls = append(calls, several...)
		role, content = "assistant", ""
	}

	message := pyjson.Object{{Key: "role", Value: role}}
	if hasContent {
		message = turn(role, content)
	}
	if len(calls) > 0 {
		calls, err = parseCalls(calls)
		if err != nil {
			return nil, err
		}
		message = append(message, pyjson.Member{Key: "tool_calls", Value: calls})
	}
	if !hasContent && len(calls) == 0 && m.First(reasoningKeys...) == "" {
		return nil, fmt.Errorf(`it has no "content" or "value", only %s: rename the key of its text`, m.Keys())
	}
	for _, key := range m.Present(append([]string{"tool_call_id", "name"}, reasoningKeys...)...) {
		message = append(message, pyjson.Member{Key: key, Value: m.Take(key)})
	}
	return append(message, m.Rest()...), nil
}

func parseRole(m *Fields) (string, error) {
	key := m.First("role", "from", "speaker")
	typed, _ := m.Take(key).(string)
	folded := fold(typed)
	switch {
	case folded == "":
		return "", fmt.Errorf(`it has no name under "role" or "from", only %s: rename the key of its role`, m.Keys())
	case roles[folded] != "":
		return roles[folded], nil
	case key == "from" && folded == "observation", folded == "function":
		return "tool", nil
	}
	return typed, nil
}

// parseContent takes the text of a message from whichever key has it.
func parseContent(m *Fields, role string) (content string, found bool, err error) {
	var source string
	for _, key := range m.Present(contentKeys...) {
		text, err := contentText(m.Take(key), role)
		switch {
		case err != nil:
			return "", false, err
		case content == "":
			content, source = text, key
		case text != "" && text != content:
			return "", false, fmt.Errorf("it has one text under %q and another under %q: take one out", source, key)
		}
	}
	return content, source != "", nil
}

// contentText joins content that is in parts, since most templates would print the list.
func contentText(value any, role string) (string, error) {
	if text, ok := Spell(value); ok {
		return text, nil
	}
	parts, ok := value.([]any)
	if !ok {
		parts = []any{value}
	}
	text, err := joinParts(parts)
	if err != nil && role == "tool" {
		return pyjson.Dump(value, pyjson.Style{}) // a result is often data
	}
	return text, err
}

func joinParts(parts []any) (string, error) {
	var joined strings.Builder
	for i, part := range parts {
		if text, ok := part.(string); ok {
			joined.WriteString(text)
			continue
		}
		object, _ := part.(pyjson.Object)
		fields := NewFields(object)
		kind, _ := fields.Take("type").(string)
		text, hasText := fields.Take("text").(string)
		if !slices.Contains([]string{"", "text", "inputtext", "outputtext"}, fold(kind)) {
			return "", fmt.Errorf("part %d is of the type %.40q, and only text can be read, "+
				"and images for a model with a vision tower: take it out", i+1, kind)
		}
		if !hasText {
			return "", fmt.Errorf(`part %d has no "text", only %s: take it out`, i+1, fields.Keys())
		}
		joined.WriteString(text)
	}
	return joined.String(), nil
}

// parseCalls gives each call a "function" whose "arguments" are an object. OpenAI's files have a
// string there, which a template would quote a second time.
func parseCalls(items []any) ([]any, error) {
	calls := make([]any, len(items))
	for i, item := range items {
		object, _ := Unquote(item).(pyjson.Object)
		call := NewFields(object)
		id := call.Take("id")
		call.Take("type")
		function := call
		if inner, ok := Unquote(call.Take("function")).(pyjson.Object); ok {
			function = NewFields(inner)
		}
		name, _ := function.Take("name").(string)
		if name == "" {
			return nil, fmt.Errorf(`call %d must be an object with a "name" and "arguments"`, i+1)
		}
		arguments := Unquote(function.Take(function.First("arguments", "parameters", "args")))
		if arguments == nil && len(function.Rest()) > 0 {
			return nil, fmt.Errorf(`call %d has no "arguments", only %s: rename the key`, i+1, function.Keys())
		}
		if arguments == nil {
			arguments = pyjson.Object{}
		}
		whole := asFunction(pyjson.Object{{Key: "name", Value: name}, {Key: "arguments", Value: arguments}})
		if id != nil {
			whole = slices.Insert(whole, 0, pyjson.Member{Key: "id", Value: id})
		}
		calls[i] = whole
	}
	return calls, nil
}

// checkRoles refuses a conversation with a role of its own that the template leaves out, as many
// templates do without a word.
func checkRoles(template *chat.Template, request chat.Request) error {
	const probe = "zq0probe"
	marked := slices.Clone(request.Messages)
	own := 0
	for i, m := range marked {
		if roles[m.Role] != m.Role {
			marked[i] = chat.Message{Role: m.Role, Content: probe}
			own++
		}
	}
	if own == 0 {
		return nil
	}
	request.Messages = marked
	text, err := template.Render(request)
	if err != nil || strings.Count(text, probe) >= own {
		return nil // a template that fails does so again on the conversation itself
	}
	i := slices.IndexFunc(marked, func(m chat.Message) bool { return m.Content == probe })
	return fmt.Errorf("the chat template leaves out a role that it does not know, such as %.40q of message %d: "+
		"use system, user, assistant or tool", marked[i].Role, i+1)
}
