//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"cmp"
	"fmt"
	"runtime"
	"unsafe"
)

type multiplication struct {
	backend C.ggml_backend_t
	threads *C.struct_ggml_threadpool
	tensors *C.struct_ggml_context
	buffer  C.ggml_backend_buffer_t
	graph   *C.struct_ggml_cgraph
	first   *C.struct_ggml_tensor
}

// Multiply builds the graph, with the weights as a file has them.
func Multiply(p Problem) (Multiplication, error) {
	m, nodes := &multiplication{}, C.size_t(2*p.Copies+1)
	start()
	if p.Metal {
		m.backend = C.ggml_backend_dev_init(metalDevice(), nil)
	} else {
		threads := min(cmp.Or(p.Threads, runtime.GOMAXPROCS(0)), C.GGML_MAX_N_THREADS)
		m.backend, m.threads = C.ggml_backend_cpu_init(), newThreads(threads)
		C.ggml_backend_cpu_set_n_threads(m.backend, C.int(threads))
		C.ggml_backend_cpu_set_threadpool(m.backend, m.threads)
	}
	if m.backend == nil {
		return nil, failure("cannot open the device")
	}
	bytes := nodes*C.ggml_tensor_overhead() + C.ggml_graph_overhead_custom(nodes, false)
	m.tensors = C.ggml_init(C.struct_ggml_init_params{mem_size: bytes, no_alloc: true})
	m.graph = C.ggml_new_graph_custom(m.tensors, nodes, false)
	x := C.ggml_new_tensor_2d(m.tensors, C.GGML_TYPE_F32, C.int64_t(p.Columns), C.int64_t(len(p.X)/p.Columns))
	copies := make([]*C.struct_ggml_tensor, p.Copies)
	for i := range copies {
		copies[i] = C.ggml_new_tensor_2d(m.tensors, C.enum_ggml_type(p.Type), C.int64_t(p.Columns), C.int64_t(p.Rows))
		product := C.ggml_mul_mat(m.tensors, copies[i], x)
		m.first = cmp.Or(m.first, product)
		C.ggml_build_forward_expand(m.graph, product)
	}
	if !C.ggml_backend_supports_op(m.backend, m.first) {
		m.Close()
		return nil, fmt.Errorf("%s is %w", p.Type, ErrNoKernel)
	}
	m.buffer = C.ggml_backend_alloc_ctx_tensors(m.tensors, m.backend)
	if m.buffer == nil {
		m.Close()
		return nil, failure("has no room for the matrices, so use a smaller one")
	}
	C.ggml_backend_tensor_set(x, unsafe.Pointer(&p.X[0]), 0, C.ggml_nbytes(x))
	whole := make([]byte, C.ggml_nbytes(copies[0]))
	for at := 0; at < len(whole); {
		at += copy(whole[at:], p.Weights)
	}
	for _, weights := range copies {
		C.ggml_backend_tensor_set(weights, unsafe.Pointer(&whole[0]), 0, C.size_t(len(whole)))
	}
	return m, nil
}

func (m *multiplication) Run() error {
	if C.ggml_backend_graph_compute(m.backend, m.graph) != C.GGML_STATUS_SUCCESS {
		return failure("failed in a product")
	}
	return nil
}

func (m *multiplication) Result(out []float32) {
	C.ggml_backend_tensor_get(m.first, unsafe.Pointer(&out[0]), 0, C.size_t(4*len(out)))
}

func (m *multiplication) Close() {
	C.ggml_backend_buffer_free(m.buffer)
	C.ggml_free(m.tensors)
	C.ggml_backend_free(m.backend)
	C.ggml_threadpool_free(m.threads)
}
