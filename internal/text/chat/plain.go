package chat

import (
	"errors"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

var errNotPlain = errors.New("a message spells a control token, " +
	"and the chat template handles it in a way that cannot be kept as text: take the token out of the message")

// findPlain returns where prompt, the rendering of request, holds spellings of control
// tokens that came from messages or tools. It renders the request again with
// each such spelling between two marks, and sees where the marks land.
func (t *Template) findPlain(request Request, prompt string) ([]tokenizer.Span, error) {
	m := marker{tokenizer: t.tokenizer}
	// Unicode sets these noncharacters aside for such uses.
	for r := rune(0xfdd0); r <= 0xfdef && m.mark == ""; r++ {
		if !strings.ContainsRune(prompt, r) {
			m.mark = string(r)
		}
	}
	messages := m.markAll(messageValues(request.Messages)).([]any)
	if request.Tools != nil {
		request.Tools = m.markAll(request.Tools).([]any)
	}
	request.Tail = m.markAll(request.Tail).(string)
	if !m.found {
		return nil, nil
	}
	if m.mark == "" {
		return nil, errNotPlain
	}
	marked, err := t.render(request, messages)
	parts := strings.Split(marked, m.mark)
	if err != nil || len(parts)%2 == 0 || strings.Join(parts, "") != prompt {
		return nil, errNotPlain
	}
	var spans []tokenizer.Span
	at := 0
	for i, part := range parts {
		if i%2 == 1 {
			spans = append(spans, tokenizer.Span{Start: at, End: at + len(part)})
		}
		at += len(part)
	}
	return spans, nil
}

type marker struct {
	tokenizer *tokenizer.Tokenizer
	mark      string
	found     bool
}

// markAll returns a copy of a value with the control tokens in its strings marked.
func (m *marker) markAll(value any) any {
	switch value := value.(type) {
	case string:
		var text strings.Builder
		at := 0
		for _, span := range m.tokenizer.FindControl(value) {
			text.WriteString(value[at:span.Start] + m.mark + value[span.Start:span.End] + m.mark)
			at, m.found = span.End, true
		}
		return text.String() + value[at:]
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = m.markAll(item)
		}
		return items
	case pyjson.Object:
		object := slices.Clone(value)
		for i := range object {
			object[i] = pyjson.Member{Key: m.markAll(object[i].Key).(string), Value: m.markAll(object[i].Value)}
		}
		return object
	}
	return value
}
