// Package parallel spreads work over threads: a spinning pool for the short operations of a forward
// pass, and an ordered pipeline for writing files.
package parallel

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"
)

// Threads resolves a user's thread count. 0 means as many as the process's affinity
// and its cgroup's CPU limit allow, which the Go runtime works out.
func Threads(asked int) int {
	if asked <= 0 {
		return runtime.GOMAXPROCS(0)
	}
	return asked
}

const (
	// A waiting thread yields this often, so that a pool with more threads than
	// processors still makes progress.
	spinsPerYield = 1 << 8
	// An idle worker sleeps after about a millisecond: longer than the gap between
	// two operations of one token, shorter than a user's pause.
	spinsBeforeSleep = 1 << 15
)

func spin(spins int) {
	if spins%spinsPerYield == 0 {
		runtime.Gosched()
	} else {
		pause()
	}
}

// Pool runs rounds of tasks on a fixed set of threads, the caller's among them.
// Only one goroutine at a time may call its methods.
type Pool struct {
	threads int
	// A round's work and count are set before waiting is, and stay until done reaches
	// count. So a thread may read them once it has taken a task from waiting.
	work          Work
	count         int64
	streams       bool
	waiting, done atomic.Int64
	shares        []share // of each thread, if the round streams

	closed   atomic.Bool
	sleepers atomic.Int32
	mutex    sync.Mutex
	wake     *sync.Cond
}

// share is consecutive tasks, on a cache line of its own.
type share struct {
	next atomic.Int64
	end  int64
	_    cpu.CacheLinePad
}

// Work is the tasks of one round. A pointer to a lasting struct is Work that costs no
// allocation, as a closure would.
type Work interface {
	Task(worker, index int)
}

type function func(worker, index int)

func (f function) Task(worker, index int) { f(worker, index) }

// NewPool starts a pool of the given size; 0 means all processors.
func NewPool(threads int) *Pool {
	p := &Pool{threads: Threads(threads)}
	p.shares = make([]share, p.threads)
	p.wake = sync.NewCond(&p.mutex)
	for worker := 1; worker < p.threads; worker++ {
		go func() {
			for p.await() {
				p.take(worker)
			}
		}()
	}
	return p
}

// Threads returns the pool's size. A task's worker number is below it.
func (p *Pool) Threads() int { return p.threads }

// Do runs a task for each index below count, and returns when all are done.
func (p *Pool) Do(count int, work Work) { p.round(count, work, false) }

// Stream is Do for tasks that read consecutive memory. Each thread begins with consecutive tasks of its own,
// so what one prefetches past its end serves the next.
func (p *Pool) Stream(count int, work Work) { p.round(count, work, true) }

func (p *Pool) round(count int, work Work, streams bool) {
	if count <= 1 || p.threads == 1 {
		for index := range count {
			work.Task(0, index)
		}
		return
	}
	p.work, p.count, p.streams = work, int64(count), streams
	for i := 0; streams && i < p.threads; i++ {
		p.shares[i].next.Store(int64(count * i / p.threads))
		p.shares[i].end = int64(count * (i + 1) / p.threads)
	}
	p.done.Store(0)
	p.waiting.Store(p.count)
	p.rouse()
	p.take(0)
	for spins := 1; p.done.Load() < p.count; spins++ {
		if spins < spinsBeforeSleep {
			spin(spins)
		} else { // the last task is long, or its thread wants this processor
			time.Sleep(50 * time.Microsecond)
		}
	}
	p.work = nil
}

// Run is Do for a function.
func (p *Pool) Run(count int, task func(worker, index int)) { p.Do(count, function(task)) }

// Ranges calls task on consecutive ranges of at most size items that cover count.
func (p *Pool) Ranges(count, size int, task func(worker, first, end int)) {
	p.Run((count+size-1)/size, func(worker, index int) {
		task(worker, index*size, min(count, (index+1)*size))
	})
}

// Copy is the built-in copy for slices that do not overlap. Only for long ones does it allocate, and use the pool.
func Copy[T any](p *Pool, dst, src []T) {
	const piece = 1 << 15
	if count := min(len(dst), len(src)); count > 4*piece {
		p.Ranges(count, piece, func(_, first, end int) { copy(dst[first:end], src[first:end]) })
		return
	}
	copy(dst, src)
}

// Close stops the workers.
func (p *Pool) Close() {
	p.closed.Store(true)
	p.rouse()
}

func (p *Pool) rouse() {
	if p.sleepers.Load() > 0 {
		p.mutex.Lock()
		p.wake.Broadcast()
		p.mutex.Unlock()
	}
}

func (p *Pool) take(worker int) {
	for left := p.waiting.Add(-1); left >= 0; left = p.waiting.Add(-1) {
		index := p.count - 1 - left
		if p.streams {
			index = p.claim(worker)
		}
		p.work.Task(worker, int(index))
		p.done.Add(1)
	}
}

// claim returns a task of the worker's share, or else of another's. One is left for each that waiting gave out.
func (p *Pool) claim(worker int) int64 {
	for i := worker; ; i++ {
		if s := &p.shares[i%p.threads]; s.next.Load() < s.end {
			if index := s.next.Add(1) - 1; index < s.end {
				return index
			}
		}
	}
}

func (p *Pool) idle() bool { return p.waiting.Load() <= 0 && !p.closed.Load() }

// await returns true when there may be a task to take, or false once the pool is closed.
func (p *Pool) await() bool {
	for spins := 1; p.idle(); spins++ {
		if spins < spinsBeforeSleep {
			spin(spins)
			continue
		}
		p.mutex.Lock()
		p.sleepers.Add(1)
		if p.idle() {
			p.wake.Wait()
		}
		p.sleepers.Add(-1)
		p.mutex.Unlock()
		spins = 0
	}
	return !p.closed.Load()
}
