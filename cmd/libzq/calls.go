// Command libzq is zq as a C library, for the bindings of other languages: build it with
// -buildmode=c-shared or c-archive. zq.h has its four functions. Nothing calls back into the
// host, which polls, and so keeps its own threads and signals.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/job"
)

func main() {}

var (
	handles atomic.Uint64 // the last one given out, to a call or a model
	calls   sync.Map
)

type event map[string]any

// call is one request under way.
type call struct {
	ctx    context.Context
	cancel func()
	events chan string // closed after the last
	// opened is the handle of a model that the call has opened, until the host has read it.
	opened atomic.Uint64
}

func start(request string) uint64 {
	c, handle := &call{events: make(chan string)}, handles.Add(1)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	calls.Store(handle, c)
	go func() {
		defer close(c.events)
		defer func() {
			if cause := recover(); cause != nil { // it would end the host's process
				c.send(failure(fmt.Errorf("a bug in zq, which is worth a report: %v", cause)))
			}
		}()
		if result, err := c.run([]byte(request)); err != nil {
			c.send(failure(err))
		} else {
			c.send(event{"result": result})
		}
	}()
	return handle
}

func failure(err error) event { return event{"error": err.Error(), "usage": usageerr.Is(err)} }

func (e event) String() string {
	text, err := json.Marshal(e)
	if err != nil {
		return failure(err).String()
	}
	return string(text)
}

func (c *call) send(e event) {
	select {
	case c.events <- e.String():
	case <-c.ctx.Done():
	}
}

func (c *call) progress(e job.Event) {
	if e.Message != "" {
		c.send(event{"message": e.Message, "warning": e.Warning})
	} else {
		c.send(event{"stage": e.Stage, "done": e.Done, "total": e.Total, "unit": e.Unit})
	}
}

// next returns "" if no event comes in time.
func next(handle uint64, wait time.Duration) string {
	if found, ok := calls.Load(handle); ok {
		var late <-chan time.Time
		if wait >= 0 {
			late = time.After(wait)
		}
		c := found.(*call)
		select {
		case e, more := <-c.events:
			if more {
				if isResult(e) {
					c.opened.Store(0)
				}
				return e
			}
		case <-late:
			return ""
		}
	}
	return failure(usageerr.Errorf("call %d has ended: start another", handle)).String()
}

func isResult(e string) bool { return strings.HasPrefix(e, `{"result":`) }

func end(handle uint64) {
	if found, ok := calls.LoadAndDelete(handle); ok {
		c := found.(*call)
		c.cancel()
		for range c.events { // until the work has stopped
			continue
		}
		_ = closeModel(c.opened.Load()) // nobody else could, and it was only read
	}
}
