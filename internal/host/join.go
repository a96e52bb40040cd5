package host

import (
	"strings"
	"time"
)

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

// Answers waits for them all.
func (s *Stream) Answers() ([]Answer, error) {
	joiners, listed := make([]Joiner, s.Choices), 0
	for e, err := range s.Events(time.Hour) {
		if err != nil {
			return nil, err
		}
		for _, l := range e.Logprobs {
			listed += 1 + len(l.Likeliest)
		}
		if listed > maxListedLogprobs {
			return nil, tooManyLogprobs("ask for fewer, or for a stream")
		}
		joiners[e.Choice].Add(e)
	}
	answers := make([]Answer, s.Choices)
	for i := range answers {
		answers[i] = joiners[i].Answer()
	}
	return answers, nil
}
