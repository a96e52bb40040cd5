package host

import (
	"cmp"
	"context"
	"iter"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/scheduler"
)

// Stream is the events of a request. It queues them, so a slow client holds nobody up.
type Stream struct {
	// Model is the name that it is served under.
	Model                 string
	Choices, PromptTokens int
	Prompts               [][]int32
	// Sampling is the settings in force.
	Sampling decode.Sampling

	host  *Host
	began time.Time
	// relays says that the events come from other streams, which have already stored their calls for replay.
	relays  bool
	cancel  func()
	release func()

	mutex  sync.Mutex
	events []decode.Event
	// usages has one for each answer, and each is the number of answers to one prompt.
	usages []decode.Usage
	each   int
	// load is the wait for the model, and total the time until the last answer ended.
	load, total time.Duration
	open        int // answers
	err         error
	changed     chan struct{}
}

// Generate checks a request and starts it. The stream must be closed.
func (h *Host) Generate(ctx context.Context, r decode.Request) (*Stream, error) {
	if h.options.Toolbox != nil && r.Prompts == nil && r.Choices <= 1 && !r.NoCalls && !r.MustCall {
		return h.generateWithTools(ctx, r)
	}
	return h.generate(ctx, r)
}

func (h *Host) newStream(name string, choices int, cancel, release func()) *Stream {
	return &Stream{
		Model: name, Choices: choices, host: h, began: time.Now(), cancel: cancel, release: release,
		usages: make([]decode.Usage, choices), each: 1, open: choices, changed: make(chan struct{}, 1),
	}
}

func (h *Host) generate(ctx context.Context, r decode.Request) (*Stream, error) {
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
	s := h.newStream(m.entry.name, p.Sequences(), cancel, release)
	s.began, s.Prompts, s.Sampling = began, p.Tokens, p.Settings()
	s.each, s.load = each, load
	for _, prompt := range p.Tokens {
		s.PromptTokens += len(prompt)
	}
	var tasks []scheduler.Task
	for index := range s.Choices {
		tasks = append(tasks, s.task(ctx, m, p, index))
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
func (s *Stream) push(choice int, u decode.Usage, events ...decode.Event) {
	s.update(func() {
		s.usages[choice] = u
		s.events = append(s.events, events...)
	})
}

// end closes one answer.
func (s *Stream) end(err error) {
	s.update(func() {
		s.open--
		s.err = cmp.Or(s.err, err)
		s.total = time.Since(s.began)
	})
}

// Events yields the stream's events as they come, and an Idle one after each silence of the given length. An error is
// the last.
func (s *Stream) Events(silence time.Duration) iter.Seq2[decode.Event, error] {
	return func(yield func(decode.Event, error) bool) {
		timer := time.NewTimer(silence)
		defer timer.Stop()
		for {
			s.mutex.Lock()
			events, over, err := s.events, s.open == 0, s.err
			s.events = nil
			s.mutex.Unlock()
			for _, e := range events {
				timer.Reset(silence)
				if e.Call != nil && !s.relays {
					s.host.calls.add(*e.Call)
				}
				if !yield(e, nil) {
					return
				}
			}
			if err != nil {
				yield(decode.Event{}, err)
			}
			if err != nil || over {
				return
			}
			select {
			case <-s.changed:
			case <-timer.C:
				timer.Reset(silence)
				if !yield(decode.Event{}, nil) {
					return
				}
			}
		}
	}
}

// Usage returns the token counts and times, which are final once the events have ended.
func (s *Stream) Usage() decode.Usage {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	sum := decode.Usage{Load: s.load, Total: s.total}
	for i, u := range s.usages {
		if i%s.each > 0 {
			u.Prompt, u.Cached = 0, 0
		}
		sum.Add(u)
		sum.PromptTime, sum.OutputTime = max(sum.PromptTime, u.PromptTime), max(sum.OutputTime, u.OutputTime)
	}
	return sum
}

// Close stops the work, and waits until it has stopped.
func (s *Stream) Close() {
	s.cancel()
	for {
		s.mutex.Lock()
		open := s.open
		s.mutex.Unlock()
		if open == 0 {
			s.release()
			return
		}
		<-s.changed
	}
}

// Answers waits until every answer has ended, and returns them.
func (s *Stream) Answers() ([]decode.Answer, error) {
	joiners, listed := make([]decode.Joiner, s.Choices), 0
	for e, err := range s.Events(time.Hour) {
		if err != nil {
			return nil, err
		}
		for _, l := range e.Logprobs {
			listed += 1 + len(l.Likeliest)
		}
		if listed > decode.MaxListedLogprobs {
			return nil, faultOf(decode.TooManyLogprobs("ask for fewer, or for a stream"))
		}
		joiners[e.Choice].Add(e)
	}
	answers := make([]decode.Answer, s.Choices)
	for i := range answers {
		answers[i] = joiners[i].Answer()
	}
	return answers, nil
}
