package gpu

import (
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Memory is a place on a GPU; the zero value is none. An allocation lasts while some Memory
// points into it, so weights and pages are dropped as they are on the CPU.
type Memory struct {
	owner *owner
	at    cuda.Address
}

// owner is too large to share a tiny allocation, which would keep it alive.
type owner [32]byte

// Plus returns the place some floats further on.
func (m Memory) Plus(floats int) Memory { return Memory{m.owner, m.at + cuda.Address(4*floats)} }

// Exists reports whether m is a place.
func (m Memory) Exists() bool { return m.at != 0 }

// Megabytes writes a size for a message.
func Megabytes(bytes int64) string { return fmt.Sprintf("%.1f MB", float64(bytes)/1e6) }

// Zeros returns cleared memory.
func (q *Queue) Zeros(bytes int) Memory {
	m := q.Allocate(bytes)
	q.Clear(m, bytes)
	return m
}

// Clear sets bytes to zero.
func (q *Queue) Clear(m Memory, bytes int) {
	if q.err == nil {
		q.note(q.stream.Clear(m.at, bytes))
	}
}

// Buffer is memory that grows as it is needed.
type Buffer struct {
	Memory
	floats int
}

// Grow returns room for some floats. The contents are not kept.
func (q *Queue) Grow(b *Buffer, floats int) Memory {
	if floats > b.floats {
		q.ForgetGraphs()
		*b = Buffer{}
		floats += floats / 8
		if floats < 1<<16 { // tables grow by a few bytes at a time
			floats *= 2
		}
		if m := q.Allocate(4 * floats); m.Exists() {
			*b = Buffer{m, floats}
		}
	}
	return b.Memory
}

func bytesOf[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

// Upload copies values to the GPU.
func Upload[T any](q *Queue, to Memory, values []T) {
	if q.err == nil && len(values) > 0 {
		q.note(q.stream.Upload(to.at, bytesOf(values)))
	}
}

// Download waits for the work so far, and copies values from the GPU.
func Download[T any](q *Queue, values []T, from Memory) {
	data := bytesOf(values)
	if q.err == nil && len(values) > 0 {
		q.note(q.stream.Download(data, from.at))
	}
	for i := 0; q.err != nil && i < len(data); i++ {
		data[i] = 0xff
	}
}

// pinnedBytes holds the logits of a few dozen tokens.
const pinnedBytes = 32 << 20

// DownloadMany is Download for many floats. The driver would copy them out of its pinned memory on one thread.
func (q *Queue) DownloadMany(pool *parallel.Pool, values []float32, from Memory) {
	// Below this, waking the threads takes longer than they save.
	const leastBytes = 2 << 20
	many := 4*len(values) >= leastBytes
	if many && q.pinned == nil && q.err == nil {
		var err error
		q.pinned, err = q.GPU.AllocatePinned(pinnedBytes)
		q.note(err)
	}
	if !many || q.err != nil {
		Download(q, values, from)
		return
	}
	pinned := simd.AsFloats(q.pinned)
	for piece := range slices.Chunk(values, len(pinned)) {
		Download(q, pinned[:len(piece)], from)
		parallel.Copy(pool, piece, pinned)
		from = from.Plus(len(piece))
	}
}

// Fill returns a buffer with the given values.
func (q *Queue) Fill(b *Buffer, values []float32) Memory {
	Upload(q, q.Grow(b, len(values)), values)
	return b.Memory
}

// Constant returns a copy of some values, or no Memory for none.
func (q *Queue) Constant(values []float32) (m Memory) {
	if len(values) > 0 {
		m = q.Allocate(4 * len(values))
		Upload(q, m, values)
	}
	return m
}

// Read copies from memory that no queued work writes to. Any goroutine may call it.
func (q *Queue) Read(to []byte, from Memory) error {
	defer runtime.KeepAlive(from.owner)
	return q.side.Download(to, from.at)
}

// Write is the reverse of Read.
func (q *Queue) Write(to Memory, from []byte) error {
	defer runtime.KeepAlive(to.owner)
	return q.side.Upload(to.at, from)
}
