// Package parallel spreads work over threads: a spinning pool for the short
// operations of a forward pass, and an ordered pipeline for writing files. It
// imports nothing from this module.
package parallel

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Threads resolves a user's thread count, in which 0 means all processors.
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
	threads  int
	current  atomic.Pointer[round]
	sleepers atomic.Int32
	mutex    sync.Mutex
	wake     *sync.Cond
}

type round struct {
	task       func(worker, index int) // nil tells the workers to stop
	count      int64
	next, done atomic.Int64
}

// NewPool starts a pool of the given size; 0 means all processors.
func NewPool(threads int) *Pool {
	p := &Pool{threads: Threads(threads)}
	p.wake = sync.NewCond(&p.mutex)
	for worker := 1; worker < p.threads; worker++ {
		go p.work(worker)
	}
	return p
}

// Threads returns the pool's size. A task's worker number is below it.
func (p *Pool) Threads() int { return p.threads }

// Run calls task once for each index below count, and returns when all are done.
func (p *Pool) Run(count int, task func(worker, index int)) {
	if count <= 1 || p.threads == 1 {
		for index := range count {
			task(0, index)
		}
		return
	}
	r := &round{task: task, count: int64(count)}
	p.publish(r)
	r.take(0)
	for spins := 1; r.done.Load() < r.count; spins++ {
		if spins < spinsBeforeSleep {
			spin(spins)
		} else { // the last task is long, or its thread wants this processor
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// Ranges calls task on consecutive ranges of at most size items that cover count.
func (p *Pool) Ranges(count, size int, task func(worker, first, end int)) {
	p.Run((count+size-1)/size, func(worker, index int) {
		task(worker, index*size, min(count, (index+1)*size))
	})
}

// Close stops the workers.
func (p *Pool) Close() { p.publish(&round{}) }

func (p *Pool) publish(r *round) {
	p.current.Store(r)
	if p.sleepers.Load() > 0 {
		p.mutex.Lock()
		p.wake.Broadcast()
		p.mutex.Unlock()
	}
}

func (r *round) take(worker int) {
	for {
		index := r.next.Add(1) - 1
		if index >= r.count {
			return
		}
		r.task(worker, int(index))
		r.done.Add(1)
	}
}

func (p *Pool) work(worker int) {
	var last *round
	for {
		last = p.await(last)
		if last.task == nil {
			return
		}
		last.take(worker)
	}
}

// await returns the first round that is not last.
func (p *Pool) await(last *round) *round {
	for spins := 1; spins < spinsBeforeSleep; spins++ {
		if r := p.current.Load(); r != last {
			return r
		}
		spin(spins)
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.sleepers.Add(1)
	defer p.sleepers.Add(-1)
	for p.current.Load() == last {
		p.wake.Wait()
	}
	return p.current.Load()
}
