// Package host is a server without its protocols: the models that it offers, one kind of
// request to them, and one stream of events in reply.
package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/quant/onload"
	"github.com/zenlm/zq/internal/server/kvdisk"
	"github.com/zenlm/zq/job"
)

// Options has no defaults: package serve fills those in, and says what each means.
type Options struct {
	job.Settings
	Models        []string
	Variants      []Variant
	Alias, Folder string
	Memory        int64

	Context                        int
	CacheType                      *gguf.Type
	CacheBytes, DiskBytes          int64
	DiskFolder                     string
	ReuseBytes                     bool
	Concurrent, Queue, BatchTokens int
	Draft                          string
	DraftTokens                    int

	Quantization onload.Recipe
	Template     string // its source
	Rope         Rope
	Steering     job.Steering
	// Sampling goes before the models' own settings, for what a request does not set.
	Sampling decode.Sampling
	// Toolbox, if not nil, has tools that the host offers and runs itself.
	Toolbox *Toolbox
	Log     *slog.Logger
}

// Host is safe for concurrent use.
type Host struct {
	Metrics *Metrics

	options Options
	life    context.Context
	end     context.CancelFunc
	disk    *kvdisk.Store
	calls   *replays
	turn    sync.Mutex
	limit   int64 // the cgroup's, or 0

	mutex   sync.Mutex
	changed *sync.Cond // an entry's model or users
	entries []*entry
	peeked  map[string]peeked
	// These count what runs or waits.
	requests, sequences int
}

// Fault is an error that a client is to blame for, or should wait out.
type Fault struct {
	Status int
	// Code is OpenAI's, and Param the request's field. Either may be "".
	Code, Param, Message string
}

func (f *Fault) Error() string { return f.Message }

// Invalid returns the Fault for a field of a request.
func Invalid(param, format string, args ...any) error {
	return &Fault{http.StatusBadRequest, "", param, fmt.Sprintf(format, args...)}
}

// New lists the models, and loads none yet.
func New(o Options) (*Host, error) {
	h := &Host{options: o, calls: newReplays(o.DiskFolder), limit: MemoryLimit()}
	h.changed = sync.NewCond(&h.mutex)
	h.Metrics = newMetrics(h)
	if err := h.enter(); err != nil {
		return nil, err
	}
	if o.DiskFolder != "" {
		var err error
		h.disk, err = kvdisk.Open(o.DiskFolder, o.DiskBytes)
		if err != nil {
			return nil, err
		}
	}
	h.life, h.end = context.WithCancel(context.Background())
	context.AfterFunc(h.life, h.broadcast)
	return h, nil
}

func (h *Host) broadcast() {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.changed.Broadcast()
}

// Preload loads the first model that was named, if any was.
func (h *Host) Preload(ctx context.Context) error {
	if len(h.options.Models) == 0 {
		return nil
	}
	err := h.Load(ctx, "")
	if failure, ok := errors.AsType[*loadFailure](err); ok {
		return failure.cause
	}
	return err
}

// Load loads a model, if that is not done yet.
func (h *Host) Load(ctx context.Context, name string) error {
	m, err := h.acquire(ctx, name)
	if err == nil {
		h.release(m)
	}
	return err
}

// Close waits for the requests under way, which the caller must have cancelled, and unloads the models.
func (h *Host) Close() {
	h.end()
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for _, e := range h.entries {
		for e.users > 0 || e.busy {
			h.changed.Wait()
		}
		h.unload(e)
	}
}

// admit reserves places for a request's sequences, or refuses it if the queue is full. done frees the places.
func (h *Host) admit(count int) (done func(), err error) {
	limit := h.options.Concurrent + h.options.Queue
	if count > limit {
		const format = "the request has %d sequences, and the server takes %d at a time: send fewer"
		return nil, Invalid("n", format, count, limit)
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	// A few requests with many sequences must not keep out one that has a slot due to it.
	hasSlot := count == 1 && h.requests < h.options.Concurrent
	if h.sequences+count > limit && !hasSlot {
		message := fmt.Sprintf("the server has its limit of %d requests under way: try again shortly", limit)
		return nil, &Fault{http.StatusTooManyRequests, "rate_limit_exceeded", "", message}
	}
	h.requests++
	h.sequences += count
	return func() {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		h.requests--
		h.sequences -= count
	}, nil
}

// use runs work on a model, as one admitted sequence.
func (h *Host) use(ctx context.Context, name string, work func(*loaded) error) error {
	done, err := h.admit(1)
	if err != nil {
		return err
	}
	defer done()
	m, err := h.acquire(ctx, name)
	if err != nil {
		return err
	}
	defer h.release(m)
	if err := ctx.Err(); err != nil {
		return err
	}
	return work(m)
}
