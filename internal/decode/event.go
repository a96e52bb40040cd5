package decode

import (
	"cmp"
	"strings"
	"time"
)

// Finish is why an answer ended, in OpenAI's words.
type Finish string

// The reasons.
const (
	Stopped Finish = "stop"
	Cut     Finish = "length"
	Called  Finish = "tool_calls"
)

// Event is the next of one answer. It has at most one of Reasoning, Content, Opened, Arguments, Call, Prompt,
// Progress and Finish. With nothing at all, it says that the stream lives.
type Event struct {
	Choice             int
	Reasoning, Content string
	// A tool call is an event with Opened, which has its ID and Name, any number with the pieces of its Arguments,
	// and one with the whole Call. All have its CallIndex. If the answer is cut, the arguments may be no JSON.
	Opened    *Call
	Arguments string
	Call      *Call
	CallIndex int

	// Logprobs and Tokens go with the first event that a token gives. A stop token goes with Finish, but in a
	// chat it has no log probability.
	Logprobs []Logprob
	Tokens   []int32
	// Prompt comes before the answer, and Progress before that.
	Prompt   *Echoed
	Progress *Progress

	// The last event has Finish and the answer's own Usage. Stop is the string that ended it, if one did, and
	// Full says that it was cut by the end of the context.
	Finish Finish
	Usage  *Usage
	Stop   string
	Full   bool
}

// Idle reports whether the event has nothing.
func (e Event) Idle() bool {
	return e.Reasoning == "" && e.Content == "" && e.Opened == nil && e.Arguments == "" && e.Call == nil &&
		e.Logprobs == nil && e.Tokens == nil && e.Prompt == nil && e.Progress == nil && e.Finish == ""
}

// Logprob is a token's log probability.
type Logprob struct {
	Token int32
	// Bytes is the token's own, which need not be UTF-8.
	Bytes     string
	Value     float64
	Likeliest []Logprob
}

// Echoed is a prompt as the model saw it.
type Echoed struct {
	Text string
	// Logprobs, if they were asked for, has one for each token. Nothing predicts the first, so it has no Value.
	Logprobs []Logprob
}

// Progress counts the tokens of a prompt. Done includes Cached.
type Progress struct {
	Total, Cached, Done int
	Time                time.Duration
}

// Usage counts the tokens of an answer or a request. In a request each prompt counts once, however many
// answers it has.
type Usage struct {
	Prompt, Cached, Output int
	// Reasoning is the part of Output that is reasoning.
	Reasoning int
	// Of the tokens that speculation Drafted, some were Accepted.
	Drafted, Accepted int
	// FirstToken and Total are from the request's arrival.
	FirstToken, Total time.Duration
	// Load is the wait for the model, PromptTime from the start of work to the first token, and OutputTime
	// from there to the last.
	Load, PromptTime, OutputTime time.Duration
}

// Add takes in the counts of another answer. Whether its times add up depends on whether it ran beside this one.
func (u *Usage) Add(more Usage) {
	u.Prompt += more.Prompt
	u.Cached += more.Cached
	u.Output += more.Output
	u.Reasoning += more.Reasoning
	u.Drafted += more.Drafted
	u.Accepted += more.Accepted
	u.FirstToken = cmp.Or(u.FirstToken, more.FirstToken)
}

// Answer is the events of one choice, joined.
type Answer struct {
	Message
	Logprobs []Logprob
	Tokens   []int32
	Prompt   *Echoed
	Finish   Finish
	Usage    Usage
	Stop     string
	Full     bool
}

// Joiner makes an Answer of events. It must not be copied once it is in use.
type Joiner struct {
	answer             Answer
	reasoning, content strings.Builder
}

// Add takes in the next event.
func (j *Joiner) Add(e Event) {
	a := &j.answer
	j.reasoning.WriteString(e.Reasoning)
	j.content.WriteString(e.Content)
	a.Logprobs = append(a.Logprobs, e.Logprobs...)
	a.Tokens = append(a.Tokens, e.Tokens...)
	switch {
	case e.Call != nil:
		a.Calls = append(a.Calls, *e.Call)
	case e.Prompt != nil:
		a.Prompt = e.Prompt
	case e.Finish != "":
		a.Finish, a.Stop, a.Full = e.Finish, e.Stop, e.Full
	}
	if e.Usage != nil {
		a.Usage = *e.Usage
	}
}

// Answer returns all so far.
func (j *Joiner) Answer() Answer {
	a := j.answer
	a.Role, a.Reasoning, a.Content = "assistant", j.reasoning.String(), j.content.String()
	return a
}
