package chat

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/internal/pyjson"
)

// Message is one turn of a conversation.
type Message struct {
	Role, Content string
	// Raw, if not nil, is what the template sees in place of Role and Content: the whole
	// message, with tool_calls, reasoning_content, content in parts and the like.
	Raw pyjson.Object
}

// ParseMessages reads a list of messages from a value that pyjson.Parse returned.
// Where the content is in parts, Content joins their text.
func ParseMessages(value any) ([]Message, error) {
	list, _ := value.([]any)
	if len(list) == 0 {
		return nil, errors.New(`"messages" must be a list of at least one message`)
	}
	messages := make([]Message, len(list))
	for i, item := range list {
		m := &messages[i]
		m.Raw, _ = item.(pyjson.Object)
		if m.Role, _ = m.Raw.Get("role").(string); m.Role == "" {
			return nil, fmt.Errorf(`message %d must be an object with a "role"`, i+1)
		}
		switch content := m.Raw.Get("content").(type) {
		case string:
			m.Content = content
		case []any:
			var joined []byte
			for _, part := range content {
				object, _ := part.(pyjson.Object)
				text, _ := object.Get("text").(string)
				joined = append(joined, text...)
			}
			m.Content = string(joined)
		}
	}
	return messages, nil
}

func messageValues(messages []Message) []any {
	values := make([]any, len(messages))
	for i, m := range messages {
		if values[i] = m.Raw; m.Raw == nil {
			values[i] = pyjson.Object{{Key: "role", Value: m.Role}, {Key: "content", Value: m.Content}}
		}
	}
	return values
}
