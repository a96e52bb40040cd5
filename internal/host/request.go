package host

import (
	"context"
	"errors"
	"time"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/sample"
)

// The limits of a request.
const (
	MaxChoices  = 128
	MaxLogprobs = 100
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
	// closing ends the reasoning once its budget is spent. It is nil if there is no budget.
	closing []int32
	chat    *answer.Prompt // or nil
	// start, if not nil, is where the answers begin in their grammar.
	start *grammar.Matcher
}

func (h *Host) plan(ctx context.Context, m *loaded, r Request) (*plan, error) {
	if m.scheduler == nil {
		return nil, Invalid("model", "%s embeds or ranks, and writes no text: use /v1/embeddings or /v1/rerank", m.entry.name)
	}
	p := &plan{Request: r}
	if err := p.readLimits(m); err != nil {
		return nil, err
	}
	var err error
	p.chain, err = sample.NewChain(r.Over(m.sampling, r.Defaults), m.language.Tokenizer, len(m.pieces))
	if wrong, ok := errors.AsType[*sample.SettingError](err); ok {
		return nil, Invalid(wrong.Name, "%v", err)
	}
	if err := h.tokenize(m, p); err != nil {
		return nil, err
	}
	if err := p.checkEcho(); err != nil {
		return nil, err
	}
	if err := p.readBudget(m); err != nil {
		return nil, err
	}
	return p, p.constrain(ctx, m)
}
