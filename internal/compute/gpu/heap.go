package gpu

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"weak"

	"github.com/zenlm/zq/internal/compute/cuda"
)

// The driver rounds an allocation of over 1 MiB up to its granule, which would nearly double the size of a KV page.
// So a queue takes slabs, and cuts them up itself.
const (
	granule = 2 << 20
	// alignment is what the driver gives, and more than any kernel needs.
	alignment = 256
)

// extent is some neighbouring bytes.
type extent struct {
	at    cuda.Address
	bytes int
}

func (e extent) end() cuda.Address { return e.at + cuda.Address(e.bytes) }

type slab struct {
	extent
	// holes are in the order of their addresses, and no two touch.
	holes []extent
}

// take returns the start of the first hole that is large enough, or 0.
func (s *slab) take(bytes int) cuda.Address {
	i := slices.IndexFunc(s.holes, func(hole extent) bool { return hole.bytes >= bytes })
	if i < 0 {
		return 0
	}
	hole := s.holes[i]
	s.holes[i] = extent{hole.at + cuda.Address(bytes), hole.bytes - bytes}
	if hole.bytes == bytes {
		s.holes = slices.Delete(s.holes, i, i+1)
	}
	return hole.at
}

func (s *slab) giveBack(freed extent) {
	i, _ := slices.BinarySearchFunc(s.holes, freed.at, func(hole extent, at cuda.Address) int {
		return int(hole.at - at)
	})
	if i < len(s.holes) && s.holes[i].at == freed.end() {
		freed.bytes += s.holes[i].bytes
		s.holes = slices.Delete(s.holes, i, i+1)
	}
	if i > 0 && s.holes[i-1].end() == freed.at {
		s.holes[i-1].bytes += freed.bytes
		return
	}
	s.holes = slices.Insert(s.holes, i, freed)
}

func (s *slab) isEmpty() bool { return len(s.holes) == 1 && s.holes[0] == s.extent }

type allocation struct {
	owner weak.Pointer[owner]
	slab  *slab
	extent
}

type heap struct {
	slabs       []*slab
	allocations []allocation
	bytes, kept int // now, and after the last collection
}

// Allocate returns memory whose contents are undefined.
func (q *Queue) Allocate(bytes int) Memory {
	if q.err != nil {
		return Memory{}
	}
	// Go's collector does not see this memory grow.
	if h := &q.heap; h.bytes-h.kept > max(256<<20, h.kept/4) {
		q.Collect()
	}
	a, err := q.find(max(bytes, 1))
	if errors.Is(err, cuda.ErrOutOfMemory) {
		q.Collect()
		a, err = q.find(max(bytes, 1))
	}
	if errors.Is(err, cuda.ErrOutOfMemory) {
		free, _ := q.GPU.FreeBytes() // it is only for the message
		err = fmt.Errorf("%w: %s more are needed, and %s of %s are free: "+
			"lower --gpu-layers, --ctx, --kv-memory or --memory",
			cuda.ErrOutOfMemory, Megabytes(int64(bytes)), Megabytes(free), Megabytes(q.GPU.Bytes))
	}
	q.note(err)
	if err != nil {
		return Memory{}
	}
	m := Memory{new(owner), a.at}
	a.owner = weak.Make(m.owner)
	q.heap.allocations = append(q.heap.allocations, a)
	q.heap.bytes += a.bytes
	return m
}

// find takes room in a slab, which it may have to add.
func (q *Queue) find(bytes int) (allocation, error) {
	sizes := []int{bytes}
	if q.GPU.SlabBytes > 0 {
		bytes = ceilDivide(bytes, alignment) * alignment
		for _, s := range q.heap.slabs {
			if at := s.take(bytes); at != 0 {
				return allocation{slab: s, extent: extent{at, bytes}}, nil
			}
		}
		// A slab holds a whole number of such allocations, since more of one size tend to follow.
		many := max(1, q.GPU.SlabBytes/bytes) * bytes
		sizes = []int{ceilDivide(many, granule) * granule, ceilDivide(bytes, granule) * granule}
	}
	var err error
	for _, size := range sizes {
		s := &slab{extent: extent{bytes: size}}
		s.at, err = q.GPU.Allocate(size)
		if err == nil {
			s.holes = []extent{s.extent}
			q.heap.slabs = append(q.heap.slabs, s)
			return allocation{slab: s, extent: extent{s.take(bytes), bytes}}, nil
		}
	}
	return allocation{}, err
}

// Collect frees the memory that nothing points to.
func (q *Queue) Collect() {
	runtime.GC()
	q.release(func(a *allocation) bool { return a.owner.Value() == nil })
}

func (q *Queue) release(unused func(*allocation) bool) {
	h := &q.heap
	q.Wait()
	h.allocations = slices.DeleteFunc(h.allocations, func(a allocation) bool {
		if !unused(&a) {
			return false
		}
		a.slab.giveBack(a.extent)
		h.bytes -= a.bytes
		return true
	})
	h.slabs = slices.DeleteFunc(h.slabs, func(s *slab) bool {
		if s.isEmpty() {
			q.note(q.GPU.Free(s.at))
		}
		return s.isEmpty()
	})
	h.kept = h.bytes
}
