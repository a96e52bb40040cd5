package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/zenlm/zq/gguf"
)

// ErrNoKernel is wrapped for a type that a device cannot multiply.
var ErrNoKernel = errors.New("left out, since ggml has no kernel for it on this device")

// Problem describes a Multiplication.
type Problem struct {
	GPU           *GPU // or nil for the CPU
	Threads       int
	Type          gguf.Type
	Rows, Columns int
	// Weights are some rows, which repeat down the matrix.
	Weights []byte
	Copies  int
	X       []float32
}

// Multiplication is a graph of one input's products with copies of a matrix.
type Multiplication struct {
	threads                       *threads
	backend, arena, buffer, graph handle
	first                         *tensor
}

func newMultiplication(p Problem) (*Multiplication, error) {
	if err := Load(""); err != nil {
		return nil, err
	}
	device := lib.DeviceOfType(cpuType)
	if p.GPU != nil {
		devices, err := handlesOf(*p.GPU)
		if err != nil {
			return nil, err
		}
		device = devices[0]
	}
	m := &Multiplication{backend: lib.NewBackend(device, 0)}
	if m.backend == 0 {
		return nil, failure("cannot open the device")
	}
	m.threads = startThreads(p.Threads)
	if p.GPU == nil {
		lib.SetThreads(m.backend, int32(m.threads.count))
		lib.SetPool(m.backend, m.threads.pool)
	}
	return m, nil
}

// Multiply builds the graph, with the weights as a file has them.
func Multiply(p Problem) (*Multiplication, error) {
	m, err := newMultiplication(p)
	if err != nil {
		return nil, err
	}
	nodes := uintptr(2*p.Copies + 1)
	m.arena = lib.NewArena(arenaParameters{
		bytes: nodes*lib.TensorOverhead() + lib.GraphOverhead(nodes, false), noAlloc: true,
	})
	m.graph = lib.NewGraph(m.arena, nodes, false)
	x := lib.NewMatrix(m.arena, int32(gguf.F32), int64(p.Columns), int64(len(p.X)/p.Columns))
	copies := make([]*tensor, p.Copies)
	for i := range copies {
		copies[i] = lib.NewMatrix(m.arena, int32(p.Type), int64(p.Columns), int64(p.Rows))
		product := lib.Multiply(m.arena, copies[i], x)
		m.first = cmp.Or(m.first, product)
		lib.Expand(m.graph, product)
	}
	if !lib.Supports(m.backend, m.first) {
		m.Close()
		return nil, fmt.Errorf("%s is %w", p.Type, ErrNoKernel)
	}
	m.buffer = lib.Allocate(m.arena, m.backend)
	if m.buffer == 0 {
		m.Close()
		return nil, failure("has no room for the matrices, so use a smaller one")
	}
	lib.Write(x, unsafe.Pointer(&p.X[0]), 0, lib.Bytes(x))
	whole := make([]byte, lib.Bytes(copies[0]))
	for at := 0; at < len(whole); {
		at += copy(whole[at:], p.Weights)
	}
	for _, weights := range copies {
		lib.Write(weights, unsafe.Pointer(&whole[0]), 0, uintptr(len(whole)))
	}
	return m, nil
}

// Run computes all the products, and waits.
func (m *Multiplication) Run() (err error) {
	m.threads.lead(func() {
		if lib.Compute(m.backend, m.graph) != 0 {
			err = failure("failed in a product")
		}
	})
	return err
}

// Result reads the first product.
func (m *Multiplication) Result(out []float32) {
	lib.Read(m.first, unsafe.Pointer(&out[0]), 0, uintptr(4*len(out)))
}

// Close frees the matrices.
func (m *Multiplication) Close() {
	lib.FreeBuffer(m.buffer)
	lib.FreeArena(m.arena)
	lib.FreeBackend(m.backend)
	m.threads.stop()
}
