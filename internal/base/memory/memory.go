// Package memory tells how much of it the process can take.
package memory

import (
	"math"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Limit returns the bytes of the cgroup's limit, or else of the machine's memory.
func Limit() int64 {
	limit, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
	if err != nil {
		return math.MaxInt64
	}
	return int64(min(limit, math.MaxInt64))
}

// Available returns the bytes that can be allocated within the machine's memory and the cgroup's limit.
// Cached files count as free, since the system drops them when it must.
func Available() int64 {
	heap := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(heap)
	taken := heap[0].Value.Uint64() - heap[1].Value.Uint64()
	return min(Limit()-int64(taken), unclaimed())
}
