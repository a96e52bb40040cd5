package parse

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
)

// dialect is what a template needs to be given, and what it shows of that.
type dialect struct {
	calls                     callSupport
	showsTools, printsResults bool
	// dropsSystem says that it never prints the system message, and resultsDropSystem not when results come last.
	dropsSystem, resultsDropSystem bool
	// oneCall says that it prints one call of a message, and callsAlone that it prints none beside content.
	oneCall, callsAlone bool

	argumentsAsText bool
	// shortIDs are of nine letters and digits. With nameInID they are functions.NAME:NUMBER, and stand for the name.
	shortIDs, nameInID bool
	// emptyReasoning says that every turn of the assistant needs the field. reasoningAsPart puts it into the content.
	emptyReasoning, reasoningAsPart bool
	// functionsVariable says that the tools are read from functions, as JSON text.
	functionsVariable bool
	// toolsInSystem says that they are read from the system message, as JSON text. Phi-4-mini has them so.
	toolsInSystem bool
	thinking      thinkingSwitch
}

type callSupport int

const (
	notPrinted callSupport = iota
	unreadable
	printed
)

// request gives a conversation in the template's terms.
func (d dialect) request(r Request) chat.Request {
	request := chat.Request{AddGenerationPrompt: !r.NoOpening, PlainContent: true, Now: r.Now, Images: r.Images}
	for _, tool := range r.Tools {
		request.Tools = append(request.Tools, tool.Definition)
	}
	if d.functionsVariable {
		functions := dump(append([]any{}, request.Tools...))
		request.Variables = object("functions", functions, "datetime", r.Now.Format(time.DateOnly))
	}
	// Of two variables with one name the later counts, so the client's own come after the guessed ones.
	if r.Thinking != nil && d.thinking.name != "" {
		value := d.thinking.off
		if *r.Thinking {
			value = d.thinking.on
		}
		request.Variables = append(request.Variables, object(d.thinking.name, value)...)
	}
	request.Variables = append(request.Variables, r.Variables...)
	if r.Thinking != nil {
		request.Variables = append(request.Variables, object("enable_thinking", *r.Thinking)...)
	}
	offersInSystem := d.toolsInSystem && len(r.Tools) > 0
	if offersInSystem {
		r.Messages = withInstruction(r.Messages, "")
	}
	ids := callIDs{dialect: d, given: map[string]string{}}
	for _, m := range r.Messages {
		message := chat.Message{Role: m.Role, Content: m.Content, Raw: d.message(m, &ids)}
		request.Messages = append(request.Messages, message)
	}
	if offersInSystem {
		functions := make([]any, len(r.Tools))
		for i, tool := range r.Tools {
			functions[i] = functionOf(tool.Definition)
		}
		request.Messages[0].Raw = append(request.Messages[0].Raw, object("tools", dump(functions))...)
	}
	return request
}

func (d dialect) message(m Message, ids *callIDs) pyjson.Object {
	var content any = m.Content
	if d.reasoningAsPart && m.Reasoning != "" {
		content = []any{object("type", "thinking", "thinking", m.Reasoning), object("type", "text", "text", m.Content)}
	}
	raw := object("role", m.Role, "content", content)
	if m.Name != "" {
		raw = append(raw, object("name", m.Name)...)
	}
	if m.CallID != "" {
		raw = append(raw, object("tool_call_id", ids.ofResult(m.CallID))...)
	}
	if m.Reasoning != "" || d.emptyReasoning && m.Role == "assistant" {
		raw = append(raw, object("reasoning_content", m.Reasoning, "reasoning", m.Reasoning)...)
	}
	var calls []any
	for _, call := range m.Calls {
		arguments := call.parsedArguments()
		if _, isText := arguments.(string); d.argumentsAsText && !isText {
			arguments = dump(arguments)
		}
		function := object("name", call.Name, "arguments", arguments)
		calls = append(calls, object("id", ids.ofCall(call), "type", "function", "function", function))
	}
	if calls != nil {
		raw = append(raw, object("tool_calls", calls)...)
	}
	return raw
}

// callIDs respells a client's ids for a template that takes only some.
type callIDs struct {
	dialect
	given map[string]string
	count int
}

func (c *callIDs) ofCall(call Call) string {
	if c.nameInID {
		c.given[call.ID] = fmt.Sprintf("functions.%s:%d", call.Name, c.count)
		c.count++
	}
	return c.ofResult(call.ID)
}

func (c *callIDs) ofResult(id string) string {
	if own, ok := c.given[id]; ok {
		return own
	}
	isShort := len(id) == shortID && !slices.ContainsFunc([]byte(id), func(b byte) bool { return !isWord(b) })
	if c.shortIDs && (!isShort || strings.Contains(id, "_")) {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(id)))[:shortID]
	}
	return id
}
