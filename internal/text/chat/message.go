package chat

import (
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// Message is one turn of a conversation.
type Message struct {
	Role, Content string
	// Raw, if not nil, is what the template sees in place of Role and Content: the whole
	// message, with tool_calls, reasoning_content, content in parts and the like.
	Raw pyjson.Object
}

// ParseMessages reads a list of messages from a value that pyjson.Parse returned.
func ParseMessages(value any) ([]Message, error) {
	list, _ := value.([]any)
	if len(list) == 0 {
		return nil, errors.New(`"messages" must be a list of at least one message`)
	}
	messages := make([]Message, len(list))
	for i, item := range list {
		m := &messages[i]
		m.Raw, _ = item.(pyjson.Object)
		m.Role, _ = m.Raw.Get("role").(string)
		if m.Role == "" {
			return nil, fmt.Errorf(`message %d must be an object with a "role"`, i+1)
		}
		content := m.Raw.Get("content")
		text, isText := content.(string)
		if !isText && content != nil {
			return nil, fmt.Errorf(`the "content" of message %d must be a string`, i+1)
		}
		m.Content = text
	}
	return messages, nil
}

func messageValues(messages []Message) []any {
	values := make([]any, len(messages))
	for i, m := range messages {
		if m.Raw == nil {
			values[i] = pyjson.Object{{Key: "role", Value: m.Role}, {Key: "content", Value: m.Content}}
		} else {
			values[i] = prepare(m.Raw)
		}
	}
	return values
}

// prepare does to a message what transformers does before a template sees it: null
// content is dropped, and reasoning is offered under both names that templates read.
func prepare(message pyjson.Object) pyjson.Object {
	nullContent := func(m pyjson.Member) bool { return m.Key == "content" && m.Value == nil }
	message = slices.DeleteFunc(slices.Clone(message), nullContent)
	index := func(key string) int {
		return slices.IndexFunc(message, func(m pyjson.Member) bool { return m.Key == key })
	}
	for _, key := range []string{"reasoning_content", "thinking", "reasoning"} {
		reasoning := message.Get(key)
		if reasoning == nil {
			continue
		}
		if index("thinking") < 0 {
			message = slices.Insert(message, 0, pyjson.Member{Key: "thinking", Value: reasoning})
		}
		if index("reasoning_content") < 0 {
			message = append(message, pyjson.Member{Key: "reasoning_content"})
		}
		message[index("reasoning_content")].Value = reasoning
		break
	}
	return message
}
