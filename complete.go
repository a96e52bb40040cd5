package zq

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/reply"
)

// Request asks for one answer. It has Turns, or Text or Tokens to continue as they are.
type Request struct {
	// Turns are a whole chat. Pass all of them each time: only what follows the part shared with
	// the last call is computed.
	Turns  []Turn
	Text   string
	Tokens []int32
	// Tools are on offer in a chat. MustCall forces a call, whose arguments then fit the tool's Parameters.
	Tools    []Tool
	MustCall bool
	// OnText, if not nil, is given the pieces of the answer's Content as they come.
	OnText func(piece string)
	GenerateOptions
}

// Turn is a Message that may also be about tools. Role is "system", "user", "assistant" or "tool".
type Turn struct {
	Role, Content string
	// Reasoning and Calls are the assistant's.
	Reasoning string
	Calls     []ToolCall
	// CallID is the call that a tool's result answers. Without it, results answer the calls in their order.
	CallID string
}

// Tool is a function that the model may call.
type Tool struct {
	Name, Description string
	// Parameters is the JSON Schema of its arguments; nil means that it has none.
	Parameters json.RawMessage
}

// ToolCall is the model's wish to call a tool.
type ToolCall struct {
	ID, Name string
	// Arguments is a JSON object, unless the model broke off or wrote something else.
	Arguments string
}

// FinishReason says why an answer ended.
type FinishReason string

// The reasons.
const (
	// FinishStop is for the model's own end, and for one of the texts in Stop.
	FinishStop FinishReason = "stop"
	// FinishLength is for MaxTokens, and for a full context.
	FinishLength FinishReason = "length"
	// FinishToolCalls is for an answer that has Calls, and awaits their results.
	FinishToolCalls FinishReason = "tool_calls"
)

// Usage counts tokens as "zq serve" does.
type Usage struct {
	// OutputTokens includes the ReasoningTokens, and the stop token.
	PromptTokens, OutputTokens, ReasoningTokens int
}

// Answer is the assistant's Turn, which can be added to a chat as it is.
type Answer struct {
	Turn
	// Tokens are all that the model wrote, without the stop token.
	Tokens       []int32
	FinishReason FinishReason
	Usage        Usage
}

// Complete returns a whole answer. Cancelling the context stops the work.
func (m *Model) Complete(ctx context.Context, r Request) (Answer, error) {
	asked, err := r.decoded()
	if err != nil {
		return Answer{}, err
	}
	whole, err := m.answer(ctx, r.GenerateOptions, func(*reply.Conversation) (decode.Request, error) {
		return asked, nil
	}, func(piece string, _ error) bool {
		if r.OnText != nil {
			r.OnText(piece)
		}
		return true
	})
	if err != nil {
		return Answer{}, err
	}
	a := Answer{
		Turn:   Turn{Role: "assistant", Content: whole.Text, Reasoning: whole.Reasoning},
		Tokens: whole.Tokens, FinishReason: FinishReason(whole.FinishReason),
		Usage: Usage{whole.Usage.Prompt, whole.Usage.Output, whole.Usage.Reasoning},
	}
	earlier := 0
	for _, turn := range r.Turns {
		earlier += len(turn.Calls)
	}
	for i, call := range whole.Calls {
		if call.ID == "" { // Mistral's templates take only ids of nine letters and digits
			call.ID = fmt.Sprintf("call%05d", earlier+i)
		}
		a.Calls = append(a.Calls, ToolCall{call.ID, call.Name, call.Arguments})
	}
	return a, nil
}

func (r Request) decoded() (asked decode.Request, err error) {
	chats := len(r.Turns) > 0
	switch {
	case chats && (r.Text != "" || r.Tokens != nil || r.Raw) || r.Text != "" && r.Tokens != nil:
		return asked, usageerr.Errorf("a request has one of Turns, Text and Tokens, and only the last two are raw")
	case !chats && (len(r.Tools) > 0 || r.MustCall):
		return asked, usageerr.Errorf("only a chat can call tools: give Turns")
	case !chats:
		return decode.Request{Prompts: []decode.Prompt{{Text: r.Text, Tokens: r.Tokens}}}, nil
	case r.MustCall && len(r.Tools) == 0:
		return asked, usageerr.Errorf("MustCall has no tool to call: give Tools")
	}
	asked.MustCall = r.MustCall
	for i, turn := range r.Turns {
		message, err := turn.decoded()
		if err != nil {
			return asked, usageerr.Errorf("turn %d %w", i+1, err)
		}
		asked.Messages = append(asked.Messages, message)
	}
	for i, tool := range r.Tools {
		taken := slices.ContainsFunc(r.Tools[:i], func(other Tool) bool { return other.Name == tool.Name })
		if tool.Name == "" || taken {
			return asked, usageerr.Errorf("tool %d has the name %q: give each a name of its own", i+1, tool.Name)
		}
		if tool.Parameters == nil {
			tool.Parameters = json.RawMessage(`{"type": "object", "properties": {}}`)
		}
		parameters, err := parseSchema("the schema of the tool "+tool.Name, tool.Parameters)
		if err != nil {
			return asked, err
		}
		offered := parse.NewTool(tool.Name, tool.Description, parameters)
		offered.Strict = r.MustCall
		asked.Tools = append(asked.Tools, offered)
	}
	return asked, nil
}

func (t Turn) decoded() (decode.Message, error) {
	message := decode.Message{Role: t.Role, Content: t.Content, Reasoning: t.Reasoning, CallID: t.CallID}
	switch {
	case !slices.Contains([]string{"system", "user", "assistant", "tool"}, t.Role):
		return message, fmt.Errorf("has the role %q: give system, user, assistant or tool", t.Role)
	case t.Role != "assistant" && (len(t.Calls) > 0 || t.Reasoning != ""):
		return message, fmt.Errorf("has Calls or Reasoning, which are the assistant's, but the role %q", t.Role)
	case t.Role != "tool" && t.CallID != "":
		return message, fmt.Errorf("has a CallID, which is for a tool's result, but the role %q", t.Role)
	}
	for _, call := range t.Calls {
		message.Calls = append(message.Calls, decode.Call{ID: call.ID, Name: call.Name, Arguments: call.Arguments})
	}
	return message, nil
}

// parseSchema keeps the order of the properties, which is the order in which the model writes them.
func parseSchema(what string, text json.RawMessage) (any, error) {
	schema, err := pyjson.Parse(text)
	if err != nil {
		return nil, usageerr.Errorf("%s is no JSON: %w", what, err)
	}
	if _, ok := schema.(pyjson.Object); !ok {
		return nil, usageerr.Errorf("%s is no JSON object: give a JSON Schema", what)
	}
	return schema, nil
}
