package parallel

import (
	"context"
	"sync"
)

// Ordered makes count pieces on several threads and hands them to consume in
// order, one at a time. A worker waits until its piece is consumed before it
// makes another, so produce may reuse one buffer for each worker. The error of
// the earliest failing piece is returned, whatever the thread count.
func Ordered(ctx context.Context, threads, count int,
	produce func(worker, index int) ([]byte, error), consume func(index int, data []byte) error,
) error {
	var (
		mutex      sync.Mutex
		turnTaken  = sync.NewCond(&mutex)
		next, turn int
		failure    error
		workers    sync.WaitGroup
	)
	for worker := range min(Threads(threads), count) {
		workers.Go(func() {
			mutex.Lock()
			for next < count && failure == nil {
				index := next
				next++
				mutex.Unlock()
				var data []byte
				err := ctx.Err()
				if err == nil {
					data, err = produce(worker, index)
				}
				mutex.Lock()
				for turn != index {
					turnTaken.Wait()
				}
				if failure == nil && err == nil {
					mutex.Unlock()
					err = consume(index, data)
					mutex.Lock()
				}
				if failure == nil {
					failure = err
				}
				turn++
				turnTaken.Broadcast()
			}
			mutex.Unlock()
		})
	}
	workers.Wait()
	return failure
}
