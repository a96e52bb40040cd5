// Package memory tells how much more of it the process can take.
package memory

import (
	"math"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Available returns the bytes that can be allocated within the machine's memory and the cgroup's limit.
// Cached files count as free, since the system drops them when it must.
func Available() int64 {
	limit, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
	if err != nil {
		limit = math.MaxInt64
	}
	heap := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(heap)
	taken := heap[0].Value.Uint64() - heap[1].Value.Uint64()
	return min(int64(min(limit, math.MaxInt64))-int64(taken), unclaimed())
}
