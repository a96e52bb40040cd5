package llamacpp

import (
	"cmp"
	"runtime"
)

// maxThreads is ggml's limit.
const maxThreads = 512

// threads are those that compute. Without a pool, ggml starts them again for each token. Under OpenMP each
// thread that leads a pass gets a team of its own, which spins afterwards, so it is always the same one.
type threads struct {
	count       int
	pool        handle
	tasks       chan func()
	taskIsEnded chan struct{}
}

func startThreads(count int) *threads {
	t := &threads{
		count: min(cmp.Or(count, runtime.GOMAXPROCS(0)), maxThreads),
		tasks: make(chan func()), taskIsEnded: make(chan struct{}),
	}
	go func() {
		runtime.LockOSThread() // for good, so that the team ends with it
		for task := range t.tasks {
			task()
			t.taskIsEnded <- struct{}{}
		}
	}()
	t.lead(func() {
		p := new([poolParameterBytes]byte)
		lib.PoolDefaults(p, int32(t.count))
		t.pool = lib.NewPool(p)
	})
	return t
}

// lead runs a task on the leading thread, and waits for it.
func (t *threads) lead(task func()) {
	t.tasks <- task
	<-t.taskIsEnded
}

func (t *threads) stop() {
	lib.FreePool(t.pool)
	close(t.tasks)
}
