// Package work bounds the time and memory that a constraint may take. The algorithms are deeply recursive and any of
// their steps may be the last that is paid for, so they end by a panic, which Guard turns into an error.
package work

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"
)

// A unit of work is about one visit to a node, or ten bytes that are kept.
const (
	// Node is the price of a new node.
	Node = 24
	// long is the work past which a job gives way to others.
	long = 1 << 16
	// heavy is the work past which a job needs one of the heavySlots.
	heavy = 1 << 19
	// checkEvery is the work between two looks at the context.
	checkEvery = 1 << 12
	maxDepth   = 5000
)

// ErrTooComplex is the end of a job that has used up its budget.
var ErrTooComplex = errors.New("the constraint is too complex")

// heavySlots lets only a few costly jobs go on at once, so that many of them together take neither all the cores nor
// many times the memory of one.
var heavySlots = make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/4))

// Meter counts the work of one job at a time.
type Meter struct {
	ctx                  context.Context
	spent, check, budget int
	depth, guards        int
	holdsSlot            bool
}

type failure struct{ err error }

// Begin starts a job.
func (m *Meter) Begin(ctx context.Context, budget int) {
	*m = Meter{ctx: ctx, budget: budget}
}

// Spent returns the job's work so far.
func (m *Meter) Spent() int { return m.spent }

// Guard runs a part of the job, and returns the error that ended it early. Guards may nest.
func (m *Meter) Guard(part func()) (err error) {
	depth := m.depth
	m.guards++
	defer func() {
		m.depth = depth
		m.guards--
		if m.guards == 0 && m.holdsSlot {
			<-heavySlots
			m.holdsSlot = false
		}
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.err
		default:
			panic(cause)
		}
	}()
	part()
	return nil
}

// Fail ends the innermost Guard with an error.
func Fail(format string, args ...any) {
	panic(failure{fmt.Errorf(format, args...)})
}

// Spend pays for some work, and fails if the budget is used up or the job is cancelled.
func (m *Meter) Spend(units int) {
	m.spent += units
	if m.spent >= m.check {
		m.review()
	}
}

func (m *Meter) review() {
	if m.spent > m.budget {
		Fail("%w: shorten it, or give it fewer alternatives that overlap", ErrTooComplex)
	}
	if m.spent > heavy && !m.holdsSlot {
		select {
		case heavySlots <- struct{}{}:
			m.holdsSlot = true
		case <-m.ctx.Done():
		}
	}
	if err := m.ctx.Err(); err != nil {
		panic(failure{err})
	}
	if m.spent > long {
		// Other clients' tokens come first. After runtime.Gosched this processor would take the job straight back,
		// where one that is idle takes over the goroutines that wait behind the model's step.
		time.Sleep(time.Microsecond)
	}
	m.check = m.spent + checkEvery
}

// Enter pays for a level of recursion, which Leave ends.
func (m *Meter) Enter() {
	m.Spend(1)
	m.depth++
	if m.depth > maxDepth {
		Fail("%w: it nests more than %d deep", ErrTooComplex, maxDepth)
	}
}

// Leave ends a level of recursion.
func (m *Meter) Leave() { m.depth-- }
