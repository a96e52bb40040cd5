// Package gpu is the engine's operations on a CUDA GPU. The kernels are in kernels/, and are embedded
// as PTX.
//
// It is batch invariant, as the CPU is: an output's bits depend only on its row and its token.
package gpu

import (
	"embed"
	"errors"
	"fmt"
	"unsafe"

	"github.com/zenlm/zq/internal/compute/cuda"
)

//go:embed ptx/*.ptx
var modules embed.FS

func readModule(name string) ([]byte, error) { return modules.ReadFile("ptx/" + name + ".ptx") }

// Queue runs operations on one GPU, in order. Only one goroutine at a time may use it.
//
// After a failure its operations do nothing, and what is downloaded is NaN, until Err is called.
type Queue struct {
	GPU *cuda.GPU

	stream, side *cuda.Stream // the second is for Read and Write
	err          error
	heap         heap
	graphs       map[any]cuda.Graph // 0 for work that has run once

	// stagesAll has the self-check's small products take the kernel that is meant for large ones.
	stagesAll bool

	input, partials, staging Buffer
	// For calls with the host's values.
	hostInputs, hostOutputs Buffer
	pinned                  []byte
}

// Open returns a queue, which must be closed.
func Open(gpu *cuda.GPU) (q *Queue, err error) {
	q = &Queue{GPU: gpu, graphs: map[any]cuda.Graph{}}
	q.stream, err = gpu.NewStream()
	if err == nil {
		q.side, err = gpu.NewStream()
	}
	if err != nil {
		return nil, fmt.Errorf("%s cannot be used: %w", gpu, err)
	}
	return q, nil
}

// Close frees all of the queue's memory.
func (q *Queue) Close() {
	q.ForgetGraphs()
	q.release(func(*allocation) bool { return true })
	_, _ = q.stream.Close(), q.side.Close() // nothing is lost if they fail
	if q.pinned != nil {
		_ = q.GPU.FreePinned(q.pinned) // likewise
		q.pinned = nil
	}
}

// Wait returns when the work so far is done.
func (q *Queue) Wait() { q.note(q.stream.Wait()) }

// Err waits for the work so far, and returns its first failure. A nil queue has none.
func (q *Queue) Err() error {
	if q == nil {
		return nil
	}
	q.Wait()
	err := q.err
	q.err = nil
	return err
}

// Failed reports, without waiting, whether Err has a failure to return already.
func (q *Queue) Failed() bool { return q.err != nil }

func (q *Queue) note(err error) {
	switch {
	case q.err != nil || err == nil:
	case errors.Is(err, cuda.ErrOutOfMemory):
		q.err = fmt.Errorf("%s: %w", q.GPU, err)
	default:
		q.err = fmt.Errorf("%s failed, so use --device cpu and report it: %w", q.GPU, err)
	}
}

type kernel struct{ module, name string }

func grid(x, y, z, threads, sharedFloats int) cuda.Shape {
	return cuda.Shape{Grid: [3]int{x, y, z}, Threads: threads, SharedBytes: 4 * sharedFloats}
}

const (
	lanes           = 32
	reductionFloats = 32
	// maxSharedFloats is what a block may have on every GPU.
	maxSharedFloats = 48 << 10 / 4
)

// launch queues a kernel. The fields of T are those of its struct in C.
func launch[T any](q *Queue, k kernel, shape cuda.Shape, arguments T) {
	if q.err != nil || min(shape.Grid[0], shape.Grid[1], shape.Grid[2]) == 0 {
		return
	}
	f, err := q.GPU.Function(k.module, k.name, readModule)
	if err == nil {
		err = q.stream.Launch(f, shape, unsafe.Slice((*byte)(unsafe.Pointer(&arguments)), unsafe.Sizeof(arguments)))
	}
	if err != nil {
		q.note(fmt.Errorf("kernel %s: %w", k.name, err))
	}
}

const maxGraphs = 128

// Repeat runs work whose launches are the same whenever the key is. The first run brings buffers
// to their size, the second is recorded as a graph, and later ones replay that.
func (q *Queue) Repeat(key any, work func()) {
	graph, seen := q.graphs[key]
	switch {
	case !seen:
		work()
		if len(q.graphs) == maxGraphs {
			q.ForgetGraphs()
		}
		if q.err == nil {
			q.graphs[key] = 0
		}
		return
	case graph == 0 && q.err == nil:
		var err error
		graph, err = q.stream.Capture(work)
		q.note(err)
		if q.err == nil {
			q.graphs[key] = graph
		}
	}
	if q.err == nil {
		q.note(q.stream.Replay(graph))
	}
}

// ForgetGraphs must be called when memory that the work of Repeat uses is dropped.
func (q *Queue) ForgetGraphs() {
	for _, graph := range q.graphs {
		if graph != 0 {
			q.note(q.stream.Forget(graph))
		}
	}
	clear(q.graphs)
}

func ceilDivide(a, b int) int { return (a + b - 1) / b }

func flag(b bool) int32 {
	if b {
		return 1
	}
	return 0
}
