package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/sample"
)

// The limits of a request.
const (
	MaxChoices             = 128
	MaxLogprobs            = 100
	maxStops, maxStopBytes = 32, 256
)

// Request asks for text, in any protocol. It has Messages or Prompts.
type Request struct {
	Model    string
	Messages []Message
	Prompts  []Prompt
	// Before is tokens that go before the rendered Messages.
	Before []int32

	Tools []Tool
	// MustCall forces a call: of the tool Only, unless that is "". NoCalls forbids any, and OneCall a second.
	MustCall, NoCalls, OneCall bool
	Only                       string
	// Allowed, if not nil, names the tools that may be called. The model is shown all.
	Allowed []string

	// Prefill says that the last message is the assistant's, and is to be continued. Events have only the new text.
	Prefill bool
	// NoGenerationPrompt ends the prompt after the last message.
	NoGenerationPrompt bool
	// Thinking, if not nil, is the template's enable_thinking, and Effort, if not "", its reasoning_effort.
	Thinking  *bool
	Effort    string
	Variables pyjson.Object
	// RawReasoning leaves reasoning in the content, with its markers.
	RawReasoning bool
	// ReasoningBudget, if not nil, is the most tokens of reasoning. Then the ReasoningBudgetMessage and the marker
	// that ends reasoning are forced.
	ReasoningBudget        *int
	ReasoningBudgetMessage string

	// The content may be held to one of these: a JSON Schema, a grammar in GBNF, a regular expression, or a
	// list of texts. ConstraintField is its name in the request, for errors.
	Schema          any
	Grammar, Regex  string
	Among           []string
	ConstraintField string

	// Sampling goes before the server's settings and the model's, and the protocol's Defaults after them.
	Sampling
	Defaults Sampling

	// Choices is how many answers each prompt gets; 0 means 1. MaxTokens is 0 for as many as fit. No stop token
	// comes before MinTokens.
	Choices, MaxTokens, MinTokens int
	// PromptOnly computes the prompt, and writes nothing.
	PromptOnly bool
	// Stop and StopTokens end an answer, and are left out of it unless KeepStop is set.
	Stop       []string
	StopTokens []int32
	KeepStop   bool
	// IgnoreStopTokens bans the model's own.
	IgnoreStopTokens bool
	// Indent, if not 0, cuts the answer at a line, after the first, that is indented by less. MaxTime, if not 0,
	// cuts it at the first end of a line that comes so long after the first token.
	Indent  int
	MaxTime time.Duration
	// Special spells out all control tokens in the answer, and Preserved the ones that it lists.
	Special   bool
	Preserved []string

	// Logprobs, if not nil, asks for each token's log probability, with so many of the likeliest. They are the
	// model's own, or with AfterSampling those of the final draw.
	Logprobs      *int
	AfterSampling bool
	// Echo, ReturnTokens and ReportProgress ask for an Event's Prompt, Tokens and Progress.
	Echo, ReturnTokens, ReportProgress bool
}

// A chat is made of these.
type (
	Message = answer.Message
	Call    = answer.Call
	Tool    = answer.Tool
)

// NewTool returns a tool with its definition.
func NewTool(name, description string, parameters any) Tool {
	return answer.NewTool(name, description, parameters)
}

// Prompt is what to continue: Tokens or Parts if one of them is not nil, and otherwise Text.
type Prompt struct {
	Text   string
	Tokens []int32
	// Parts are joined. Each has Text or Tokens, and there is a BOS only if the first is text.
	Parts []Prompt
	// Infill, if not nil, asks for the middle of a file, which begins with Text.
	Infill *Infill
	// NoBOS leaves out the token that begins the model's prompts.
	NoBOS bool
}

// Infill is the text around a gap, and other files of the project.
type Infill struct {
	Prefix, Suffix string
	Files          []File
}

// File is one that helps to fill a gap.
type File struct{ Name, Text string }

// Sampling has nil for a setting that is not given.
type Sampling = sample.Settings

// LlamaDefaults returns the sampling settings of llama-server.
func LlamaDefaults() Sampling { return sample.LlamaDefaults() }

// OllamaDefaults returns the sampling settings of Ollama.
func OllamaDefaults() Sampling { return sample.OllamaDefaults() }

// plan is a request in one model's terms.
type plan struct {
	Request
	prompts [][]int32
	chain   *sample.Chain
	chat    *answer.Prompt   // or nil
	grammar *grammar.Grammar // or nil
}

func (h *Host) plan(ctx context.Context, m *loaded, r Request) (*plan, error) {
	if m.scheduler == nil {
		return nil, Invalid("model", "%s embeds or ranks, and writes no text: use /v1/embeddings or /v1/rerank", m.entry.name)
	}
	p := &plan{Request: r}
	if len(r.Stop) > maxStops || slices.ContainsFunc(r.Stop, func(s string) bool { return len(s) > maxStopBytes }) {
		return nil, Invalid("stop", "a request may have %d stop strings of %d bytes each", maxStops, maxStopBytes)
	}
	p.Stop = slices.DeleteFunc(slices.Clone(r.Stop), func(s string) bool { return s == "" })
	var err error
	if p.chain, err = sample.NewChain(r.Over(m.sampling, r.Defaults), m.language.Tokenizer, len(m.pieces)); err != nil {
		return nil, Invalid(err.(*sample.SettingError).Name, "%v", err)
	}
	if err := h.tokenize(m, p); err != nil {
		return nil, err
	}
	for _, prompt := range p.prompts {
		if err := m.fits(cmp.Or(p.promptField(), "prompt"), prompt, 1); err != nil {
			return nil, err
		}
	}
	return p, p.constrain(ctx, m)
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
	var err error
	if p.chat, err = h.render(m, p.Request); errors.Is(err, answer.ErrToolChoice) {
		return Invalid("tool_choice", "%v", err)
	} else if err != nil {
		return Invalid("messages", "%v", err)
	}
	p.prompts, p.Stop = [][]int32{p.chat.Tokens}, append(p.Stop, m.stops...)
	return nil
}

func (h *Host) render(m *loaded, r Request) (*answer.Prompt, error) {
	return m.format.Render(answer.Request{
		Messages: r.Messages, Tools: r.Tools, MustCall: r.MustCall, NoCalls: r.NoCalls, OneCall: r.OneCall, Only: r.Only,
		Allowed: r.Allowed, Prefill: r.Prefill, NoOpening: r.NoGenerationPrompt, RawReasoning: r.RawReasoning,
		Thinking: r.Thinking, Variables: r.Variables, Recall: h.calls.find,
	})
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
			var prompt *answer.Prompt
			if prompt, err = h.render(m, r); err == nil {
				tokens = prompt.Tokens
			}
		}
		if err != nil {
			return Invalid("", "%v", err)
		}
		return nil
	})
	return append([]int32{}, tokens...), limit, err
}
