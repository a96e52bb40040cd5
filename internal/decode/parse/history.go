package parse

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Each function here returns a changed copy of a history, in time linear in its size.

// Claude Code's system prompt begins with a line for billing, with a value that changes in each request. It would
// leave no two prompts a common prefix.
var (
	billingLine  = regexp.MustCompile(`(?m)^x-anthropic-billing-header:.*\n*`)
	billingValue = regexp.MustCompile(`\bcch=\w+`)
)

// standardize gives each role its usual name, each call an id, and each result the id of a call.
func standardize(messages []Message) []Message {
	messages = slices.Clone(messages)
	var waiting []Call
	count := 0
	for i := range messages {
		m := &messages[i]
		switch m.Role {
		case "system", "developer":
			m.Role = "system"
			m.Content = billingValue.ReplaceAllString(billingLine.ReplaceAllString(m.Content, ""), "cch=0")
		case "tool", "function":
			m.Role = "tool"
			if len(waiting) > 0 {
				m.CallID, waiting = cmp.Or(m.CallID, waiting[0].ID), waiting[1:]
			}
		case "assistant":
			m.Calls = slices.Clone(m.Calls)
			for j := range m.Calls {
				m.Calls[j].ID = cmp.Or(m.Calls[j].ID, fmt.Sprintf("call%05d", count))
				count++
			}
			waiting = m.Calls
		}
	}
	return messages
}

// nameResults gives each result the name of the tool that it comes from.
func nameResults(messages []Message) []Message {
	messages = slices.Clone(messages)
	names := map[string]string{}
	for i, m := range messages {
		for _, call := range m.Calls {
			names[call.ID] = call.Name
		}
		if m.Role == "tool" {
			messages[i].Name = cmp.Or(m.Name, names[m.CallID])
		}
	}
	return messages
}

// contentAsReasoning suits a template that takes either content or reasoning beside calls.
func contentAsReasoning(messages []Message) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		if len(m.Calls) > 0 && m.Reasoning != "" && m.Content != "" {
			messages[i].Reasoning, messages[i].Content = m.Reasoning+"\n\n"+m.Content, ""
		}
	}
	return messages
}

// contentApart moves the content that stands beside calls to a message before them.
func contentApart(messages []Message) (apart []Message) {
	for _, m := range messages {
		if len(m.Calls) > 0 && m.Content != "" {
			apart = append(apart, Message{Role: m.Role, Content: m.Content, Reasoning: m.Reasoning})
			m.Content, m.Reasoning = "", ""
		}
		apart = append(apart, m)
	}
	return apart
}

// callsApart gives each call a message of its own, with its result right after it.
func callsApart(messages []Message) (apart []Message) {
	for i := 0; i < len(messages); i++ {
		m := messages[i]
		if len(m.Calls) < 2 {
			apart = append(apart, m)
			continue
		}
		start := i + 1
		byID := map[string][]int{}
		for ; i+1 < len(messages) && messages[i+1].Role == "tool"; i++ {
			byID[messages[i+1].CallID] = append(byID[messages[i+1].CallID], i+1)
		}
		placed := map[int]bool{}
		for _, call := range messages[start-1].Calls {
			m.Calls = []Call{call}
			apart = append(apart, m)
			m.Content, m.Reasoning = "", ""
			if results := byID[call.ID]; len(results) > 0 {
				apart = append(apart, messages[results[0]])
				placed[results[0]], byID[call.ID] = true, results[1:]
			}
		}
		for j := start; j <= i; j++ {
			if !placed[j] {
				apart = append(apart, messages[j])
			}
		}
	}
	return apart
}

// spellCalls writes calls into their messages' content.
func spellCalls(messages []Message, write func([]Call) string) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		if len(m.Calls) > 0 {
			messages[i].Content, messages[i].Calls = joinTexts("\n", m.Content, write(m.Calls)), nil
		}
	}
	return messages
}

// spellResults makes each run of results one turn of the user.
func spellResults(messages []Message) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		if m.Role == "tool" {
			messages[i].Content = "<tool_response>\n" + m.Content + "\n</tool_response>"
		}
	}
	messages = merge(messages, "\n", func(_, next Message) bool { return next.Role == "tool" })
	for i, m := range messages {
		if m.Role == "tool" {
			messages[i] = Message{Role: "user", Content: m.Content}
		}
	}
	return messages
}

// withInstruction adds a text to the system message.
func withInstruction(messages []Message, text string) []Message {
	if len(messages) > 0 && messages[0].Role == "system" {
		text, messages = joinTexts("\n\n", messages[0].Content, text), messages[1:]
	}
	return append([]Message{{Role: "system", Content: text}}, messages...)
}

// alternate suits a template that wants users and assistants by turns. Only system messages at the start keep their
// role, and only if keepSystem.
func alternate(messages []Message, keepSystem bool) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		keepSystem = keepSystem && m.Role == "system"
		if m.Role == "system" && !keepSystem {
			messages[i].Role = "user"
		}
	}
	return merge(messages, "\n\n", func(last, _ Message) bool { return last.Role != "tool" && len(last.Calls) == 0 })
}

// userFirst suits a template that wants the user to begin, where a client has cut off the start of a history.
func userFirst(messages []Message) []Message {
	at := slices.IndexFunc(messages, func(m Message) bool { return m.Role != "system" })
	if at >= 0 && messages[at].Role == "assistant" {
		return slices.Concat(messages[:at], []Message{{Role: "user"}}, messages[at:])
	}
	return messages
}

// merge joins the neighbours that have the same role, where a function agrees.
func merge(messages []Message, separator string, joins func(last, next Message) bool) (merged []Message) {
	for len(messages) > 0 {
		count := 1
		for count < len(messages) && messages[count].Role == messages[0].Role &&
			joins(messages[count-1], messages[count]) {
			count++
		}
		contents, reasonings := make([]string, count), make([]string, count)
		for i, m := range messages[:count] {
			contents[i], reasonings[i] = m.Content, m.Reasoning
		}
		m := messages[count-1]
		m.Content, m.Reasoning = joinTexts(separator, contents...), joinTexts(separator, reasonings...)
		merged, messages = append(merged, m), messages[count:]
	}
	return merged
}

// joinTexts joins those that are not empty.
func joinTexts(separator string, texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), separator)
}
