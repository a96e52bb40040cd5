// Package schedule runs many sequences through one model. Each step takes a token from
// every sequence that is decoding and a share of the next prompts. Their keys and values
// lie in one pool of pages, which sequences with a common prefix share. It imports engine,
// kvdisk and matrix.
package schedule

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/kvdisk"
	"github.com/zenlm/zq/internal/matrix"
)

// Options adjusts a Scheduler.
type Options struct {
	// Concurrent is the most sequences in a step, and BatchTokens the most tokens of prompts.
	Concurrent, BatchTokens int
	// Pages is the size of the pool. It must hold Context tokens, the most in a sequence.
	Pages, Context int
	Disk           *kvdisk.Store // or nil
	// Variant describes the model itself, for the tasks that name none. New sets its Model.
	Variant
	// DraftTokens are guessed at a time: by Draft, or if that is nil from earlier text.
	DraftTokens int
	Draft       *engine.Model
	// Turn is held while the model runs, so that several do not fight over the processors.
	Turn *sync.Mutex
	Log  *slog.Logger
}

// Variant is the model, or one of its engine.Model.Variant.
type Variant struct {
	Model *engine.Model
	// Identity is a fingerprint of the weights, and Label their name.
	Identity, Label string
	// Spell, if not nil, returns what a token stands for. A prompt then takes the tokens
	// of a cached sequence wherever those spell the same.
	Spell func(token int32) string
}

// Task is one sequence to continue. Its functions are called one at a time, on the
// scheduler's threads, and must not block.
type Task struct {
	Context context.Context
	Prompt  []int32
	*Variant
	// Next picks a token, and says whether it wants another. It may change logits.
	Next func(logits []float32, history []int32) (token int32, more bool, err error)
	// End is called once, last. Without an error, Next or the context's length ended the task.
	End func(Usage, error)
}

// Usage counts a task's tokens.
type Usage struct {
	// Of the Prompt's tokens, some were found in Memory and some on Disk.
	Prompt, Memory, Disk int
	Drafted, Accepted    int
}

// ErrClosed ends the tasks that Close finds.
var ErrClosed = errors.New("the server is shutting down")

// Scheduler is safe for concurrent use.
type Scheduler struct {
	// These are as of the last step.
	Running, Waiting, PagesInUse, PagesCached atomic.Int64

	options Options
	model   *engine.Model
	pool    *pool
	saver   *saver

	mutex    sync.Mutex
	arrivals []*sequence
	closed   bool
	wake     chan struct{}
	done     chan struct{}

	// The rest belongs to the loop. Both lists are by age, and all that run are older than all that wait.
	running, waiting []*sequence
	steps            []engine.Step
	stepping         []*sequence
	logits           []float32
}

// sequence is a task under way.
type sequence struct {
	Task
	usage    Usage
	tokens   []int32
	session  *engine.Session
	long     bool // as engine.Model.IsLong has it
	admitted time.Time
	started  bool
	next     engine.Step

	pages     []*page
	published int         // of the pages
	loading   chan loaded // not nil while the disk is read

	speculation
	finished bool
	err      error
}

// New loads the model's weights, and starts the loop.
func New(ctx context.Context, m *engine.Model, o Options) (*Scheduler, error) {
	session, err := m.NewSession(ctx)
	if err != nil {
		return nil, err
	}
	// One token loads the head, and shows that the model runs.
	if _, err := session.Next(ctx, []int32{0}); err != nil {
		return nil, err
	}
	if session.Clear(); !m.Paged() {
		o.DraftTokens = 0
	}
	s := &Scheduler{options: o, model: m, pool: newPool(m, o.Pages), wake: make(chan struct{}, 1), done: make(chan struct{})}
	for m.Queue() != nil && s.pool.made < o.Pages { // so that a card runs out of memory now or never
		s.pool.grow()
		if err := m.Err(); err != nil {
			return nil, err
		}
	}
	s.options.Model, s.saver = m, newSaver(o)
	go s.loop()
	return s, nil
}

// Submit adds a task, whose prompt must be of valid tokens, and shorter than the context.
func (s *Scheduler) Submit(t Task) {
	t.Variant = cmp.Or(t.Variant, &s.options.Variant)
	s.mutex.Lock()
	closed := s.closed
	if !closed {
		s.arrivals = append(s.arrivals, &sequence{Task: t, tokens: slices.Clone(t.Prompt), usage: Usage{Prompt: len(t.Prompt)}})
	}
	s.mutex.Unlock()
	if s.rouse(); closed {
		t.End(Usage{}, ErrClosed)
	}
}

// Close ends all tasks, and waits for the disk.
func (s *Scheduler) Close() {
	s.mutex.Lock()
	s.closed = true
	s.mutex.Unlock()
	s.rouse()
	<-s.done
	s.saver.close()
}

func (s *Scheduler) rouse() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *Scheduler) loop() {
	defer close(s.done)
	for {
		s.mutex.Lock()
		closed := s.closed
		s.waiting, s.arrivals = append(s.waiting, s.arrivals...), nil
		s.mutex.Unlock()
		s.retire(closed)
		if closed && len(s.running) == 0 {
			return
		}
		s.plan()
		s.Running.Store(int64(len(s.running)))
		s.Waiting.Store(int64(len(s.waiting)))
		s.PagesCached.Store(int64(s.pool.idle.Len()))
		s.PagesInUse.Store(int64(s.pool.limit - s.pool.available()))
		if len(s.stepping) > 0 {
			s.step()
		} else if !slices.ContainsFunc(s.running, func(q *sequence) bool { return q.finished }) {
			<-s.wake
		}
	}
}

// retire ends the sequences that are finished or no longer wanted.
func (s *Scheduler) retire(closed bool) {
	over := func(q *sequence) bool {
		if s.settle(q); q.loading != nil {
			return false
		}
		switch {
		case q.finished:
		case q.Context.Err() != nil:
			q.err = context.Cause(q.Context)
		case closed:
			q.err = ErrClosed
		default:
			return false
		}
		s.release(q)
		q.End(q.usage, q.err)
		return true
	}
	s.running, s.waiting = slices.DeleteFunc(s.running, over), slices.DeleteFunc(s.waiting, over)
}

func pagesFor(tokens int) int { return (tokens + matrix.PagePositions - 1) / matrix.PagePositions }
