package host

import (
	"cmp"
	"context"
	"iter"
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

	mutex  sync.Mutex
	events []Event
	// usages has one for each answer, and each prompt has so many answers.
	usages []Usage
	each   int
	// load is the wait for the model, and total the time until the last answer ended.
	load, total time.Duration
	open        int // answers
	err         error
	changed     chan struct{}
}

// Generate checks a request and starts it. The stream must be closed.
func (h *Host) Generate(ctx context.Context, r Request) (*Stream, error) {
	if h.options.Toolbox != nil && r.Prompts == nil && r.Choices <= 1 && !r.NoCalls && !r.MustCall {
		return h.generateWithTools(ctx, r)
	}
	return h.generate(ctx, r)
}

func (h *Host) newStream(name string, choices int, cancel, release func()) *Stream {
	return &Stream{
		Model: name, Choices: choices, host: h, began: time.Now(), cancel: cancel, release: release,
		usages: make([]Usage, choices), each: 1, open: choices, changed: make(chan struct{}, 1),
	}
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
	load := time.Since(began)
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
	s.each, s.load = each, load
	for _, prompt := range p.prompts {
		s.PromptTokens += len(prompt)
	}
	var tasks []schedule.Task
	for index := range s.Choices {
		tasks = append(tasks, newChoice(ctx, s, m, p, index).task())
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

// push adds events of one answer, with its usage so far.
func (s *Stream) push(choice int, u Usage, events ...Event) {
	s.update(func() {
		s.usages[choice] = u
		s.events = append(s.events, events...)
	})
}

// end closes one answer.
func (s *Stream) end(err error) {
	s.update(func() {
		s.open, s.err, s.total = s.open-1, cmp.Or(s.err, err), time.Since(s.began)
	})
}

// add takes in the counts of another answer. Whether its times add up depends on whether it ran beside this one.
func (u *Usage) add(more Usage) {
	u.Prompt += more.Prompt
	u.Cached += more.Cached
	u.Output += more.Output
	u.Reasoning += more.Reasoning
	u.Drafted += more.Drafted
	u.Accepted += more.Accepted
	u.FirstToken = cmp.Or(u.FirstToken, more.FirstToken)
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
				timer.Reset(silence)
				if e.sampled != nil {
					s.host.calls.add(*e.sampled)
				}
				e.sampled = nil
				if !yield(e, nil) {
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
				timer.Reset(silence)
				if !yield(Event{}, nil) {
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
	sum := Usage{Load: s.load, Total: s.total}
	for i, u := range s.usages {
		if i%s.each > 0 {
			u.Prompt, u.Cached = 0, 0
		}
		sum.add(u)
		sum.PromptTime, sum.OutputTime = max(sum.PromptTime, u.PromptTime), max(sum.OutputTime, u.OutputTime)
	}
	return sum
}

// Close stops the work, and waits until it has stopped.
func (s *Stream) Close() {
	for s.cancel(); ; <-s.changed {
		s.mutex.Lock()
		open := s.open
		s.mutex.Unlock()
		if open == 0 {
			s.release()
			return
		}
	}
}
