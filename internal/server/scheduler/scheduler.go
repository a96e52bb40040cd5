// Package scheduler runs many sequences through one model, by continuous batching. Each step takes a token from every
// sequence that is decoding, and a share of the next prompts (chunked prefill). The KV cache is one pool of pages,
// which sequences with a common prefix share (prefix caching).
package scheduler

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// Options adjusts a Scheduler.
type Options struct {
	// Variant is the model itself, for the tasks that name none.
	Variant
	// Concurrent is the most sequences in a step, and BatchTokens the most tokens of prompts.
	Concurrent, BatchTokens int
	// Pages is the size of the pool. It must hold Context tokens, the most in a sequence.
	Pages, Context int
	// Windows, if not 0, is how many of the pages have their part for the sliding layers, which see Window tokens.
	// It is at least LeastWindows, and each page is then a SlidingPage.
	Window, Windows int
	// Snapshots is how many recurrent states are kept, for a model that has one.
	Snapshots int
	Disk      *kvdisk.Store // or nil
	// DraftTokens are guessed at a time: by the MTP head, by a session of NewDrafter, or else from earlier text.
	DraftTokens int
	MTP         bool
	NewDrafter  func(context.Context) (Drafter, error)
	// Prepare, if not nil, does a short piece of work that speeds up later steps. It is called while there is
	// no task, until it returns false.
	Prepare func() (more bool, err error)
	// Turn is held while the model runs, so that several do not fight over the processors.
	Turn *sync.Mutex
	Log  *slog.Logger
}

// Variant is the model, or a fine-tune that shares its steps.
type Variant struct {
	Engine Engine
	// Label is the name of the weights.
	Label string
	// Spell, if not nil, returns what a token stands for. A prompt then takes the tokens
	// of a cached sequence wherever those spell the same.
	Spell func(token int32) string
}

// Task is one sequence to continue. Its functions are called one at a time, except as Score says. Only the
// Next of a Slow task may take long.
type Task struct {
	Context context.Context
	// Prompt has at least one token, and no more than the context holds.
	Prompt []int32
	*Variant
	// Progress, if not nil, hears how many of the prompt's tokens are done: when the task starts, and then
	// after each step that adds some.
	Progress func(u Usage, done int)
	// Score, if not nil, is given the logits that predict each token of the prompt but the first, once and
	// before any Next. Calls for different positions may run at once. Such a prompt cannot come from the cache.
	Score func(position int, logits []float32)
	// Next picks a token, and says whether it wants another. It may change logits.
	Next func(logits []float32, history []int32) (token int32, more bool, err error)
	// Slow says that the time of Next is in the client's hands, as under a grammar. The other sequences then go
	// on while it runs. It should return soon once Context ends.
	Slow bool
	// End is called once, last. Without an error, Next or the context's length ended the task.
	End func(Usage, error)
}

// Usage counts a task's tokens.
type Usage struct {
	// Of the Prompt's tokens, some were found in Memory and some on Disk.
	Prompt, Memory, Disk int
	Drafted, Accepted    int
}

// Status is a scheduler as of its last step.
type Status struct {
	Running                          []Slot
	Waiting, PagesInUse, PagesCached int
	// These count the parts for the sliding layers, under Options.Windows.
	WindowsInUse, WindowsCached int
}

// Slot is a running sequence.
type Slot struct {
	// Task numbers the sequences, from 1.
	Task int
	Usage
	Output int
}

// ErrClosed ends the tasks that Close finds.
var ErrClosed = errors.New("the server is shutting down")

// Scheduler is safe for concurrent use.
type Scheduler struct {
	options   Options
	engine    Engine
	pool      *pool
	snapshots *pool // nil without a recurrent state
	saver     *saver
	// slowLane has a place for each request that may run a Next that has proved slow.
	slowLane chan struct{}

	mutex     sync.Mutex
	arrivals  []*sequence
	submitted int
	status    Status
	closed    bool
	wake      chan struct{}
	done      chan struct{}

	// The rest belongs to the loop. Sequences run in the order of their admission. The first of them is never
	// sent back for another's sake, so there is always progress.
	running, waiting []*sequence
	stepping         []*sequence
	steps            []Step
	logits           []float32
}

// sequence is a task under way.
type sequence struct {
	Task
	number  int
	request *request
	usage   Usage
	tokens  []int32
	started bool
	// unscored is the first position whose logits Score has yet to see.
	unscored int

	// These are set while it runs.
	session   Session
	root      kvdisk.Key
	admitted  time.Time
	pages     []*page
	published int     // of the pages
	viewed    []*page // those whose part for the sliding layers it needs
	next      Step
	// For a hybrid, common is how many of its tokens the cache had pages of. recent are its latest snapshots.
	common int
	points engine.SnapshotPoints
	recent []*page

	images softtoken.Layout
	// One of these is not nil while work for the sequence goes on beside the loop.
	loading  chan loaded
	choosing chan choice
	seeing   chan error
	// ownLogits is the copy from which a Slow task chooses.
	ownLogits []float32

	speculation
	finished bool
	err      error
}

// New starts the loop.
func New(o Options) *Scheduler {
	if !o.Engine.TakesBackSteps() {
		o.DraftTokens = 0
	}
	s := &Scheduler{
		options: o, engine: o.Engine, pool: newPool(o.Engine.NewPage, o.Pages),
		snapshots: newSnapshots(o), saver: newSaver(o),
		slowLane: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/4)),
		wake:     make(chan struct{}, 1), done: make(chan struct{}),
	}
	s.pool.windows = newWindows(o)
	go s.loop()
	return s
}

// Submit adds the tasks of one request. Requests share the slots evenly, however many tasks each has.
func (s *Scheduler) Submit(tasks ...Task) {
	if !s.enqueue(tasks) {
		for _, t := range tasks {
			t.End(Usage{}, ErrClosed)
		}
	}
	s.wakeLoop()
}

func (s *Scheduler) enqueue(tasks []Task) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.closed {
		return false
	}
	r := &request{turn: make(chan struct{}, 1)}
	for _, t := range tasks {
		t.Variant = cmp.Or(t.Variant, &s.options.Variant)
		s.submitted++
		// The prompt is clipped, not copied: the answers to it share it until they add a token.
		q := &sequence{Task: t, number: s.submitted, request: r, tokens: slices.Clip(t.Prompt)}
		q.usage.Prompt = len(t.Prompt)
		s.arrivals = append(s.arrivals, q)
	}
	return true
}

// Status returns what runs and waits.
func (s *Scheduler) Status() Status {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	status := s.status
	status.Running = slices.Clone(status.Running)
	return status
}

// Close ends all tasks, and waits for the disk.
func (s *Scheduler) Close() {
	s.mutex.Lock()
	s.closed = true
	s.mutex.Unlock()
	s.wakeLoop()
	<-s.done
	s.saver.close()
}

func (s *Scheduler) wakeLoop() {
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
		if closed && len(s.running)+len(s.waiting) == 0 {
			return
		}
		s.plan()
		s.noteStatus()
		switch {
		case len(s.stepping) > 0:
			s.step()
		case s.options.Prepare != nil && len(s.running)+len(s.waiting) == 0:
			s.prepare()
		default:
			<-s.wake
		}
	}
}

func (s *Scheduler) prepare() {
	s.options.Turn.Lock()
	defer s.options.Turn.Unlock()
	more, err := s.options.Prepare()
	if err != nil {
		s.options.Log.Warn("the weights cannot be repacked", "model", s.options.Label, "error", err.Error())
	}
	if !more {
		s.options.Prepare = nil
	}
}

func (s *Scheduler) noteStatus() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	slots := s.status.Running[:0]
	for _, q := range s.running {
		slots = append(slots, Slot{q.number, q.usage, len(q.tokens) - q.usage.Prompt})
	}
	s.status = Status{
		Running: slots, Waiting: len(s.waiting),
		PagesInUse: s.pool.limit - s.pool.available(), PagesCached: s.pool.idle.Len(),
	}
	if w := s.pool.windows; w != nil {
		s.status.WindowsInUse, s.status.WindowsCached = w.made-w.idle.Len(), w.idle.Len()
	}
}

// retire takes in the work that was done beside the loop, and ends the sequences that are finished or no longer wanted.
func (s *Scheduler) retire(closed bool) {
	over := func(q *sequence) bool {
		select {
		case result := <-q.loading:
			s.takeLoaded(q, result)
		case result := <-q.choosing:
			s.takeChoice(q, result)
		case q.err = <-q.seeing:
			q.seeing, q.finished = nil, q.err != nil
		default:
		}
		switch {
		case q.busy():
			return false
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
	s.running = slices.DeleteFunc(s.running, over)
	s.waiting = slices.DeleteFunc(s.waiting, over)
}

func (q *sequence) busy() bool { return q.loading != nil || q.choosing != nil || q.seeing != nil }

// scoring reports whether Score has yet to see some of the prompt.
func (q *sequence) scoring() bool { return q.Score != nil && q.unscored < q.usage.Prompt-1 }

// reusable returns the tokens that may come from the cache, since nothing waits for their logits.
func (q *sequence) reusable() []int32 {
	if q.scoring() {
		return q.tokens[:q.unscored]
	}
	return q.tokens[:len(q.tokens)-1]
}

func pagesFor(tokens int) int { return (tokens + PageTokens - 1) / PageTokens }
