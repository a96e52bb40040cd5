package scheduler

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

// request is what the tasks of one Submit have in common.
type request struct {
	running int
	// turn is full while one of its Slow tasks chooses, and slow says that the last of them took long.
	turn chan struct{}
	slow atomic.Bool
}

// candidate returns the waiting sequence to admit next, or nil: the first of a request with the fewest running.
func (s *Scheduler) candidate() (best *sequence) {
	for _, q := range s.waiting {
		if !q.busy() && (best == nil || q.request.running < best.request.running) {
			best = q
		}
	}
	return best
}

// share preempts sequences of the request that has the most, for as long as that evens out the requests and the
// candidate finds no room.
func (s *Scheduler) share() {
	for len(s.running) > 0 {
		q, youngest := s.candidate(), 0
		for i, other := range s.running {
			if other.request.running >= s.running[youngest].request.running {
				youngest = i
			}
		}
		if q == nil || s.running[youngest].request.running < q.request.running+2 {
			return
		}
		if _, fits := s.findRoom(q); fits {
			return
		}
		s.preempt(youngest)
	}
}

// findRoom returns the full pages that the pool has of a sequence, and whether there is a slot for it, and
// pages for the rest.
func (s *Scheduler) findRoom(q *sequence) (shared []*page, fits bool) {
	if len(s.running) >= s.options.Concurrent {
		return nil, false
	}
	needed := pagesFor(len(q.tokens)) + len(s.running) // the others will each want another
	key := q.Engine.Root(len(q.tokens))
	for rest := q.reusable(); len(rest) >= PageTokens; rest = rest[PageTokens:] {
		key = kvdisk.Block{Parent: key, Tokens: rest[:PageTokens]}.Key()
		p := s.pool.byKey[key]
		if p == nil {
			break
		}
		shared = append(shared, p)
	}
	q.common = len(shared) * PageTokens
	shared = s.resumable(shared)
	for _, p := range shared {
		if p.users > 0 {
			needed--
		}
	}
	return shared, needed <= s.pool.available() && s.hasRoomFor(q)
}

// admit starts the candidate on what the cache has of it, if there is room.
func (s *Scheduler) admit() {
	q := s.candidate()
	if q == nil || len(s.running) >= s.options.Concurrent {
		return
	}
	q.root = q.Engine.Root(len(q.tokens))
	if q.Spell != nil && q.Score == nil && !q.started {
		tokens := s.respell(q)
		if len(tokens) < s.options.Context && q.Engine.Root(len(tokens)) == q.root {
			q.tokens, q.usage.Prompt = tokens, len(tokens)
		}
	}
	s.layOut(q)
	if q.finished {
		s.wakeLoop()
		return
	}
	shared, fits := s.findRoom(q)
	if !fits {
		return
	}
	s.waiting = slices.DeleteFunc(s.waiting, func(other *sequence) bool { return other == q })
	s.running = append(s.running, q)
	q.request.running++
	q.session = q.Engine.NewSession(len(q.tokens))
	q.admitted = time.Now()
	count := s.lendPages(q, shared)
	loading := false
	if s.options.Disk != nil && s.engine.Paged() {
		loading = s.startLoading(q, count)
	}
	if !loading {
		s.takeLoaded(q, loaded{memory: count})
	}
}

// preempt sends a running sequence back to wait. It will find its pages again, if they last.
func (s *Scheduler) preempt(index int) {
	q := s.running[index]
	if q.loading != nil {
		s.takeLoaded(q, <-q.loading)
	}
	s.release(q)
	s.running = slices.Delete(s.running, index, index+1)
	s.waiting = slices.Insert(s.waiting, 0, q)
	s.wakeLoop()
}

// makeRoom gives a running sequence pages for some tokens, by preempting younger ones. It reports false if the
// sequence itself had to be preempted.
func (s *Scheduler) makeRoom(index, tokens int) bool {
	for q := s.running[index]; len(q.pages) < pagesFor(tokens) || !s.pool.windows.slide(q, tokens); {
		if len(q.pages) < pagesFor(tokens) && s.pool.available() > 0 {
			q.add(s.pool.take(nil))
			continue
		}
		s.preempt(len(s.running) - 1)
		if len(s.running) == index {
			return false
		}
	}
	return true
}
