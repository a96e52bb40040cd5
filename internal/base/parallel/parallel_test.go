package parallel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestPoolRunsEachTaskOnce(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		pool := NewPool(threads)
		for count := range 60 {
			visits := make([]int, count)
			pool.Ranges(count, 3, func(worker, first, end int) {
				if worker >= threads {
					t.Errorf("worker %d in a pool of %d", worker, threads)
				}
				for i := first; i < end; i++ {
					visits[i]++
				}
			})
			if slices.ContainsFunc(visits, func(n int) bool { return n != 1 }) {
				t.Fatalf("%d threads: visits %v", threads, visits)
			}
		}
		pool.Close()
	}
}

func TestSleepingWorkerWakes(t *testing.T) {
	pool := NewPool(2)
	defer pool.Close()
	for pool.sleepers.Load() == 0 {
		time.Sleep(time.Millisecond)
	}
	meet := make(chan int)
	var got int
	pool.Run(2, func(_, index int) { // ends only if both tasks run at once
		if index == 0 {
			meet <- 7
		} else {
			got = <-meet
		}
	})
	if got != 7 {
		t.Fatalf("got %d", got)
	}
}

func TestOrderedKeepsOrderAndReportsTheEarliestError(t *testing.T) {
	for _, threads := range []int{1, 4} {
		buffers := make([][1]byte, threads)
		var seen []byte
		err := Ordered(t.Context(), threads, 100, func(worker, index int) ([]byte, error) {
			if index >= 6 {
				return nil, fmt.Errorf("piece %d", index)
			}
			buffers[worker][0] = byte(index)
			return buffers[worker][:], nil
		}, func(_ int, data []byte) error {
			seen = append(seen, data...)
			return nil
		})
		if err == nil || err.Error() != "piece 6" || !slices.Equal(seen, []byte{0, 1, 2, 3, 4, 5}) {
			t.Errorf("%d threads: saw %v, error %v", threads, seen, err)
		}
	}
}

func TestOrderedStopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := Ordered(ctx, 3, 1<<30, func(_, _ int) ([]byte, error) { return nil, nil },
		func(int, []byte) error { cancel(); return nil })
	if !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
}

func TestStreamRunsEachTaskOnceAndKeepsAThreadsTasksTogether(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		pool := NewPool(threads)
		for count := range 200 {
			taken := make([][]int, threads)
			pool.Stream(count, function(func(worker, index int) { taken[worker] = append(taken[worker], index) }))
			all := slices.Sorted(slices.Values(slices.Concat(taken...)))
			if len(all) != count || len(slices.Compact(all)) != count || count > 0 && all[count-1] != count-1 {
				t.Fatalf("%d threads took %v of %d tasks", threads, taken, count)
			}
			for worker, tasks := range taken {
				isOwn := func(index int) bool {
					return count*worker/threads <= index && index < count*(worker+1)/threads
				}
				if other := slices.IndexFunc(tasks, func(index int) bool { return !isOwn(index) }); other >= 0 &&
					slices.ContainsFunc(tasks[other:], isOwn) {
					t.Fatalf("worker %d of %d left its share of %d tasks early: %v", worker, threads, count, tasks)
				}
			}
		}
		pool.Close()
	}
}
