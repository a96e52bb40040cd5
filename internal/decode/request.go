package decode

import (
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/model/picture"
)

// The limits of a request.
const (
	maxStops, maxStopBytes, maxStopTokens = 32, 256, 256
	// MaxListedLogprobs limits those that are held at once, with the likeliest tokens' too. Each takes some 300
	// bytes on its way to a client.
	MaxListedLogprobs = 1 << 19
)

// Request asks for text, in any protocol. It has Messages or Prompts.
type Request struct {
	// Model is its name, for a caller that has several.
	Model    string
	Messages []Message
	Prompts  []Prompt
	// Images are those whose marks the Messages have: see chat.ImageMark.
	Images []*picture.File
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
	// Now is the time that the template is told. The zero value means the present.
	Now time.Time
	// Recall, if not nil, finds a call of the history as it was sampled.
	Recall func(Call) (Call, bool)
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

	// Sampling goes before the flags and the model's settings, and the protocol's Defaults after them.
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

// Message is one turn of a chat.
type Message = parse.Message

// Call is a tool call in a message.
type Call = parse.Call

// Tool is a function on offer.
type Tool = parse.Tool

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
