package host

import (
	"cmp"
	"context"
	"iter"
	"strings"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/schedule"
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

	// Logprobs and Tokens go with the first event that a token gives. A stop token goes with Finish.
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

	sampled *answer.Call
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
	Text   string
	Tokens []int32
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

// Stream is the events of a request. It queues them, so a slow client holds nobody up.
type Stream struct {
	// Model is the name that it is served under.
	Model                 string
	Choices, PromptTokens int
	Prompts               [][]int32
	// Sampling is the settings in force.
	Sampling Sampling

	host    *Host
	began   time.Time
	cancel  func()
	release func()

	mutex   sync.Mutex
	events  []Event
	usage   Usage
	open    int // answers
	err     error
	changed chan struct{}
}

// Generate checks a request and starts it. The stream must be closed.
func (h *Host) Generate(ctx context.Context, r Request) (*Stream, error) {
	if h.options.Toolbox != nil && r.Prompts == nil && r.Choices <= 1 && !r.NoCalls && !r.MustCall {
		return h.generateWithTools(ctx, r)
	}
	return h.generate(ctx, r)
}

func (h *Host) newStream(name string, choices int, cancel, release func()) *Stream {
	return &Stream{Model: name, Choices: choices, host: h, began: time.Now(), cancel: cancel, release: release, open: choices, changed: make(chan struct{}, 1)}
}

func (h *Host) generate(ctx context.Context, r Request) (*Stream, error) {
	began, each := time.Now(), max(r.Choices, 1)
	done, err := h.admit(each * max(len(r.Prompts), 1))
	if err != nil {
		return nil, err
	}
	m, err := h.acquire(ctx, r.Model)
	if err != nil {
		done()
		return nil, err
	}
	release := func() {
		h.release(m)
		done()
	}
	p, err := h.plan(ctx, m, r)
	if err != nil {
		release()
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	s := h.newStream(m.entry.name, each*len(p.prompts), cancel, release)
	s.began, s.Prompts, s.Sampling = began, p.prompts, p.chain.Settings()
	for _, prompt := range p.prompts {
		s.PromptTokens += len(prompt)
	}
	var tasks []schedule.Task
	for index := range s.Choices {
		c := newChoice(ctx, s, m, p, index)
		tasks = append(tasks, schedule.Task{
			Context: ctx, Variant: m.variant, Prompt: p.prompts[index/each], Next: c.next, Slow: p.grammar != nil, End: c.end,
		})
	}
	m.scheduler.Submit(tasks...)
	return s, nil
}

// update changes the stream under its mutex, and wakes its reader.
func (s *Stream) update(change func()) {
	s.mutex.Lock()
	change()
	s.mutex.Unlock()
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

func (s *Stream) push(events ...Event) { s.update(func() { s.events = append(s.events, events...) }) }

// end closes one answer.
func (s *Stream) end(u Usage, err error) {
	s.update(func() {
		s.usage.add(u)
		s.open, s.err, s.usage.Total = s.open-1, cmp.Or(s.err, err), time.Since(s.began)
	})
}

func (u *Usage) add(more Usage) {
	u.Reasoning += more.Reasoning
	u.Prompt, u.Cached, u.Output, u.FirstToken = u.Prompt+more.Prompt, u.Cached+more.Cached, u.Output+more.Output, cmp.Or(u.FirstToken, more.FirstToken)
}

// Events gives them as they come, and an Idle one after each silence of the given length.
// An error is the last.
func (s *Stream) Events(silence time.Duration) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		timer := time.NewTimer(silence)
		defer timer.Stop()
		for {
			s.mutex.Lock()
			events, over, err := s.events, s.open == 0, s.err
			s.events = nil
			s.mutex.Unlock()
			for _, e := range events {
				if timer.Reset(silence); e.sampled != nil {
					s.host.calls.add(*e.sampled)
				}
				if e.sampled = nil; !yield(e, nil) {
					return
				}
			}
			if err != nil {
				yield(Event{}, err)
			}
			if err != nil || over {
				return
			}
			select {
			case <-s.changed:
			case <-timer.C:
				if timer.Reset(silence); !yield(Event{}, nil) {
					return
				}
			}
		}
	}
}

// Usage is whole once the events have ended.
func (s *Stream) Usage() Usage {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.usage
}

// Close stops the work, and waits until it has stopped.
func (s *Stream) Close() {
	for s.cancel(); ; <-s.changed {
		s.mutex.Lock()
		open := s.open
		if s.mutex.Unlock(); open == 0 {
			s.release()
			return
		}
	}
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

// Add takes in an event.
func (a *Answer) Add(e Event) {
	a.Role, a.Reasoning, a.Content, a.Logprobs = "assistant", a.Reasoning+e.Reasoning, a.Content+e.Content, append(a.Logprobs, e.Logprobs...)
	if a.Finish, a.Stop = cmp.Or(e.Finish, a.Finish), cmp.Or(e.Stop, a.Stop); e.Call != nil {
		a.Calls = append(a.Calls, *e.Call)
	}
}

// Answers waits for them all.
func (s *Stream) Answers() ([]Answer, error) {
	answers := make([]Answer, s.Choices)
	for e, err := range s.Events(time.Hour) {
		if err != nil {
			return nil, err
		}
		answers[e.Choice].Add(e)
	}
	return answers, nil
}
