//go:build llama

package llamacpp

// #cgo CXXFLAGS: -std=c++17 -DNDEBUG
// #include "bridge.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	_ "github.com/ollama/ollama/llama/llama.cpp/src" // the code behind llama.h
)

// Built says whether llama.cpp is linked.
const Built = true

var start = sync.OnceFunc(func() { C.zq_start(C.bool(probing())) })

// failure returns an error with what llama.cpp has logged.
func failure(what string) error {
	text := C.zq_take_errors()
	defer C.free(unsafe.Pointer(text))
	return fmt.Errorf("llama.cpp %s: %s", what, cmp.Or(firstLine(C.GoString(text)), "it gives no reason"))
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return line[:min(len(line), 400)]
}

// metalDevice returns nil if there is none. The module has no other GPU back end that Go compiles.
func metalDevice() C.ggml_backend_dev_t {
	start()
	return C.ggml_backend_dev_by_type(C.GGML_BACKEND_DEVICE_TYPE_GPU)
}

// Metal describes the GPU of an Apple machine.
func Metal() (name string, bytes int64, err error) {
	device := metalDevice()
	if device == nil {
		return "", 0, errors.New("there is no Metal device, which only Macs with Apple silicon have")
	}
	var free, total C.size_t
	C.ggml_backend_dev_memory(device, &free, &total)
	return C.GoString(C.ggml_backend_dev_description(device)), int64(total), nil
}

// Features names the instructions that llama.cpp was compiled for.
func Features() string {
	start()
	return C.GoString(C.llama_print_system_info())
}

type model struct {
	Options
	weights    *C.struct_llama_model
	vocabulary int
	hooks      *C.zq_hooks
	threads    *C.struct_ggml_threadpool
	cache
}

// Open loads a GGUF file, or the first shard of one, after a Try.
func Open(path string, o Options) (Model, error) {
	if err := Try(path, o); err != nil {
		return nil, err
	}
	return open(path, o, true)
}

// load reads a file, with the devices that the options ask for.
func load(path string, o Options, adjust func(*C.struct_llama_model_params)) (*C.struct_llama_model, error) {
	start()
	name, devices := C.CString(path), (*[2]C.ggml_backend_dev_t)(C.calloc(2, C.size_t(unsafe.Sizeof(uintptr(0)))))
	defer C.free(unsafe.Pointer(name))
	defer C.free(unsafe.Pointer(devices))
	if o.MetalBlocks > 0 {
		devices[0] = metalDevice()
	}
	params := C.llama_model_default_params()
	params.devices, params.n_gpu_layers = &devices[0], C.int32_t(o.MetalBlocks)
	adjust(&params)
	if weights := C.llama_model_load_from_file(name, params); weights != nil {
		return weights, nil
	}
	return nil, failure("cannot load it")
}

// open with repack lays the weights out for speed.
func open(path string, o Options, repack bool) (Model, error) {
	weights, err := load(path, o, func(p *C.struct_llama_model_params) { p.use_extra_bufts = C.bool(repack) })
	if err != nil {
		return nil, err
	}
	if C.llama_model_has_encoder(weights) && C.llama_model_has_decoder(weights) || C.llama_model_is_diffusion(weights) {
		C.llama_model_free(weights)
		return nil, errors.New("zq does not drive encoder-decoder and diffusion models: use llama.cpp's own programs")
	}
	m := &model{Options: o, weights: weights, hooks: (*C.zq_hooks)(C.calloc(1, C.sizeof_zq_hooks))}
	m.Threads = min(cmp.Or(o.Threads, runtime.GOMAXPROCS(0)), C.GGML_MAX_N_THREADS)
	m.vocabulary, m.threads = int(C.llama_vocab_n_tokens(C.llama_model_get_vocab(weights))), newThreads(m.Threads)
	return m, nil
}

// newThreads returns a pool. Without one, ggml starts its threads again for each token.
func newThreads(count int) *C.struct_ggml_threadpool {
	params := C.ggml_threadpool_params_default(C.int(count))
	return C.ggml_threadpool_new(&params)
}

func (m *model) Rewinds() bool {
	return !bool(C.llama_model_is_recurrent(m.weights) || C.llama_model_is_hybrid(m.weights))
}

func (m *model) Close() {
	if m.weights == nil {
		return
	}
	m.drop()
	C.ggml_threadpool_free(m.threads)
	C.llama_model_free(m.weights)
	C.free(unsafe.Pointer(m.hooks))
	m.weights = nil
}
