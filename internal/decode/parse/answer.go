// Package parse speaks a model's chat format in both directions. It learns from the chat template how reasoning
// and tool calls are written. From that one description it renders a conversation, takes the model's text apart as
// it comes, and gives the grammar of a forced call.
package parse

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
)

// Request is a conversation that the model is to answer.
type Request struct {
	Messages []Message
	// Images, if not nil, are those whose marks the messages have.
	Images *chat.Images
	Tools  []Tool
	// MustCall forces a call, NoCalls forbids any, and OneCall forbids a second.
	MustCall, NoCalls, OneCall bool
	// Only, unless it is empty, names the one tool that may be called. Allowed, unless it is nil, names several.
	Only    string
	Allowed []string
	// Prefill says that the last message is the assistant's and unfinished, so that the answer continues it.
	Prefill bool
	// NoOpening ends the prompt after the last message, without opening the assistant's turn.
	NoOpening bool
	// RawReasoning leaves reasoning in the content, with its markers.
	RawReasoning bool
	// Thinking, if not nil, turns reasoning on or off in a template that has such a switch.
	Thinking *bool
	// Variables are further values for the template.
	Variables pyjson.Object
	// Now is the time that the template is told. The zero value means the present.
	Now time.Time
	// MaxTokens, if not 0, lets a prompt with more be refused early, with chat.ErrTooLong.
	MaxTokens int
	// Recall, if not nil, finds a call of the history as it was sampled.
	Recall func(Call) (Call, bool)
}

// Message is a turn of a chat.
type Message struct {
	Role, Content, Reasoning string
	Calls                    []Call
	// A tool's result has the CallID that it answers. Any message may have a Name.
	CallID, Name string
}

// Call is a tool call.
type Call struct {
	ID, Name string
	// Arguments is a JSON object, unless the model broke off or wrote something else.
	Arguments string
	// Text is the JSON object that held the name and the arguments, as sampled, in the syntaxes that have one.
	Text string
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
	// Definition is what the template sees, in OpenAI's form.
	Definition pyjson.Object
}

// NewTool returns a tool with its definition.
func NewTool(name, description string, parameters any) Tool {
	function := object("name", name, "description", description, "parameters", parameters)
	return Tool{Name: name, Parameters: parameters, Definition: object("type", "function", "function", function)}
}

// RequestOf reads a conversation whose messages and tools are JSON in OpenAI's form, as in a data set.
func RequestOf(row chat.Request) Request {
	r := Request{Variables: row.Variables, Now: row.Now, Images: row.Images}
	for _, item := range row.Tools {
		definition, _ := item.(pyjson.Object)
		function := functionOf(definition)
		tool := Tool{Name: textAt(function, "name"), Parameters: function.Get("parameters"), Definition: definition}
		r.Tools = append(r.Tools, tool)
	}
	for _, m := range row.Messages {
		message := Message{
			Role: m.Role, Content: m.Content, CallID: textAt(m.Raw, "tool_call_id"), Name: textAt(m.Raw, "name"),
			Reasoning: cmp.Or(
				textAt(m.Raw, "reasoning_content"), textAt(m.Raw, "thinking"), textAt(m.Raw, "reasoning")),
		}
		calls, _ := m.Raw.Get("tool_calls").([]any)
		for _, item := range calls {
			call, _ := item.(pyjson.Object)
			function := functionOf(call)
			arguments, isText := function.Get("arguments").(string)
			if !isText && function.Get("arguments") != nil {
				arguments = dump(function.Get("arguments"))
			}
			own := Call{ID: textAt(call, "id"), Name: textAt(function, "name"), Arguments: arguments}
			message.Calls = append(message.Calls, own)
		}
		r.Messages = append(r.Messages, message)
	}
	return r
}

// functionOf unwraps a tool or a call, which some data sets give without the wrapper.
func functionOf(wrapper pyjson.Object) pyjson.Object {
	if function, ok := wrapper.Get("function").(pyjson.Object); ok {
		return function
	}
	return wrapper
}

func textAt(o pyjson.Object, key string) string {
	text, _ := o.Get(key).(string)
	return text
}

// object builds an object from keys and values in turn.
func object(pairs ...any) pyjson.Object {
	o := make(pyjson.Object, 0, len(pairs)/2)
	for i := 0; i < len(pairs); i += 2 {
		o = append(o, pyjson.Member{Key: pairs[i].(string), Value: pairs[i+1]})
	}
	return o
}

func dump(value any) string {
	text, _ := pyjson.Dump(value, pyjson.Style{}) // it is of the kinds that were parsed
	return text
}
