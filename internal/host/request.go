package host

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/sample"
)

// The limits of a request.
const (
	MaxChoices             = 128
	MaxLogprobs            = 20
	maxStops, maxStopBytes = 32, 256
)

// Request asks for text, in any protocol. It has Messages or Prompts.
type Request struct {
	Model    string
	Messages []Message
	Prompts  []Prompt

	Tools []Tool
	// MustCall forces a call: of the tool Only, unless that is "". NoCalls forbids any, and OneCall a second.
	MustCall, NoCalls, OneCall bool
	Only                       string
	// Thinking, if not nil, is the template's enable_thinking, beside its other Variables.
	Thinking  *bool
	Variables pyjson.Object
	// Schema, if not nil, is a JSON Schema that the content must satisfy.
	Schema any

	Sampling
	// Choices is how many answers each prompt gets; 0 means 1. MaxTokens is 0 for as many as fit.
	Choices, MaxTokens int
	Stop               []string
	IgnoreStopTokens   bool
	// Logprobs, if not nil, asks for each token's, with so many of the likeliest.
	Logprobs *int
}

// Message is a turn of a chat.
type Message struct {
	Role, Content, Reasoning string
	Calls                    []Call
	// A tool's result has the CallID that it answers. Any message may have a Name.
	CallID, Name string
}

// Call is a tool call. Arguments is JSON.
type Call struct{ ID, Name, Arguments string }

// Tool is a function on offer. Definition is what the template sees, in OpenAI's form.
type Tool struct {
	answer.Tool
	Definition pyjson.Object
}

// NewTool returns a tool with its definition.
func NewTool(name, description string, parameters any) Tool {
	function := pyjson.Object{{Key: "name", Value: name}, {Key: "description", Value: description}, {Key: "parameters", Value: parameters}}
	return Tool{answer.Tool{Name: name, Parameters: parameters}, pyjson.Object{{Key: "type", Value: "function"}, {Key: "function", Value: function}}}
}

// Prompt is text to continue, or if Tokens is not nil those.
type Prompt struct {
	Text   string
	Tokens []int32
}

// Sampling has nil for the model's own setting.
type Sampling struct {
	Temperature, TopP, MinP, RepeatPenalty *float64
	TopK, RepeatLastN                      *int
	Seed                                   *int64
	Presence, Frequency                    float64
	Bias                                   map[int32]float32
}

func (s Sampling) over(o sample.Options) sample.Options {
	o.Temperature, o.TopP, o.MinP = *cmp.Or(s.Temperature, &o.Temperature), *cmp.Or(s.TopP, &o.TopP), *cmp.Or(s.MinP, &o.MinP)
	o.RepeatPenalty, o.RepeatLastN = *cmp.Or(s.RepeatPenalty, &o.RepeatPenalty), *cmp.Or(s.RepeatLastN, &o.RepeatLastN)
	if o.TopK, o.Seed = max(0, *cmp.Or(s.TopK, &o.TopK)), rand.Uint64(); s.Seed != nil {
		o.Seed = uint64(*s.Seed)
	}
	if s.TopP != nil && *s.TopP == 0 { // to a sampler that is off
		o.TopK = 1
	}
	return o
}

// plan is a request in one model's terms.
type plan struct {
	Request
	prompts  [][]int32
	sampling sample.Options
	reading  answer.Options
	grammar  *grammar.Grammar // or nil
}

func (h *Host) plan(m *loaded, r Request) (*plan, error) {
	if m.scheduler == nil {
		return nil, Invalid("model", "%s embeds or ranks, and writes no text: use /v1/embeddings or /v1/rerank", m.entry.name)
	}
	p := &plan{Request: r, sampling: r.over(m.sampling), reading: answer.Options{Stop: r.Stop, Syntax: m.syntax}}
	if len(r.Stop) > maxStops || slices.ContainsFunc(r.Stop, func(s string) bool { return len(s) > maxStopBytes }) {
		return nil, Invalid("stop", "a request may have %d stop strings of %d bytes each", maxStops, maxStopBytes)
	}
	p.reading.Stop = slices.DeleteFunc(slices.Clone(r.Stop), func(s string) bool { return s == "" })
	for token := range r.Bias {
		if token < 0 || int(token) >= len(m.pieces) {
			return nil, Invalid("logit_bias", "token %d is outside the vocabulary of %d", token, len(m.pieces))
		}
	}
	if err := h.tokenize(m, p); err != nil {
		return nil, err
	}
	for _, prompt := range p.prompts {
		if err := m.fits(cmp.Or(p.promptField(), "prompt"), prompt, 1); err != nil {
			return nil, err
		}
	}
	return p, p.constrain()
}

func (p *plan) promptField() string {
	if p.Messages != nil {
		return "messages"
	}
	return ""
}

// fits checks a client's tokens, which must leave some room.
func (m *loaded) fits(param string, tokens []int32, room int) error {
	switch vocabulary := m.engine.Spec.Vocabulary; {
	case len(tokens) == 0:
		return Invalid(param, "the %s is empty: give some text", param)
	case len(tokens)+room > m.context:
		return &Fault{http.StatusBadRequest, "context_length_exceeded", param,
			fmt.Sprintf("the prompt is too long: %d tokens, and this model's maximum context length is %d tokens, with the answer", len(tokens), m.context)}
	case slices.Min(tokens) < 0 || int(slices.Max(tokens)) >= vocabulary:
		return Invalid(param, "the %s has a token outside the vocabulary of %d", param, vocabulary)
	}
	return nil
}

func (h *Host) tokenize(m *loaded, p *plan) error {
	for _, prompt := range p.Prompts {
		var err error
		if prompt.Tokens == nil {
			if prompt.Tokens, err = m.language.Prompt(prompt.Text, true); err != nil {
				return Invalid("prompt", "%v", err)
			}
		}
		p.prompts = append(p.prompts, prompt.Tokens)
	}
	if p.Prompts != nil {
		return nil
	}
	tokens, err := h.render(m, p.Request)
	if err != nil {
		return Invalid("messages", "%v", err)
	}
	end := strings.TrimSpace(m.language.Tokenizer.Decode(tokens[max(0, len(tokens)-16):]))
	p.reading.Thinking, p.reading.Reasons = strings.HasSuffix(end, answer.ThinkStart), m.reasons && !strings.HasSuffix(end, answer.ThinkEnd)
	p.prompts, p.reading.Stop = [][]int32{tokens}, append(p.reading.Stop, m.stops...)
	return nil
}

// constrain sets the tools that may be called, and the grammar if there is one.
func (p *plan) constrain() (err error) {
	var tools []answer.Tool
	for _, tool := range p.Tools {
		if !p.NoCalls && (p.Only == "" || tool.Name == p.Only) {
			tools, p.reading.Tools = append(tools, tool.Tool), append(p.reading.Tools, tool.Name)
		}
	}
	if p.MustCall && tools == nil {
		return Invalid("tool_choice", "it asks for a function that is not among the tools")
	}
	if !p.MustCall && p.Schema == nil {
		return nil
	}
	b, param := grammar.NewBuilder(), "tools"
	var choices []grammar.Place
	if tools != nil {
		choices = append(choices, p.reading.Syntax.Calls(b, tools, !p.OneCall && p.Only == ""))
	}
	if !p.MustCall {
		choices, param = append(choices, b.Value(p.Schema, true, grammar.End)), "response_format"
	}
	if p.grammar, err = b.Build(p.reading.AfterReasoning(b, b.Either(choices...))); err != nil {
		return Invalid(param, "the schema cannot be held: %v", err)
	}
	return nil
}

// Tokenize returns the prompt of a request, or its first, however long.
func (h *Host) Tokenize(ctx context.Context, r Request, addSpecial bool) (tokens []int32, limit int, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) (err error) {
		switch limit = m.context; {
		case r.Prompts != nil && addSpecial:
			tokens, err = m.language.Prompt(r.Prompts[0].Text, true)
		case r.Prompts != nil:
			tokens, err = m.language.Tokenizer.Encode(r.Prompts[0].Text, true)
		case m.template == nil:
			err = fmt.Errorf("%s holds no chats", m.entry.name)
		default:
			tokens, err = h.render(m, r)
		}
		if err != nil {
			return Invalid("", "%v", err)
		}
		return nil
	})
	return append([]int32{}, tokens...), limit, err
}
