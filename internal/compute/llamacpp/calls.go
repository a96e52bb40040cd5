package llamacpp

import (
	"fmt"
	"reflect"
	"unsafe"
)

// handle is a pointer to something of llama.cpp's that zq never looks into.
type handle uintptr

// calls are the functions of llama.h and ggml's headers that zq uses. All checked versions declare them alike.
type calls struct {
	SetLog     func(callback uintptr, data uintptr) `c:"llama_log_set"`
	Start      func()                               `c:"llama_backend_init"`
	SystemInfo func() string                        `c:"llama_print_system_info"`

	ModelDefaults func() parameters                      `c:"llama_model_default_params"`
	LoadModel     func(path string, p parameters) handle `c:"llama_model_load_from_file"`
	FreeModel     func(model handle)                     `c:"llama_model_free"`
	HasEncoder    func(model handle) bool                `c:"llama_model_has_encoder"`
	HasDecoder    func(model handle) bool                `c:"llama_model_has_decoder"`
	IsDiffusion   func(model handle) bool                `c:"llama_model_is_diffusion"`
	IsRecurrent   func(model handle) bool                `c:"llama_model_is_recurrent"`
	IsHybrid      func(model handle) bool                `c:"llama_model_is_hybrid"`
	Width         func(model handle) int32               `c:"llama_model_n_embd"`
	Layers        func(model handle) int32               `c:"llama_model_n_layer"`
	Window        func(model handle) int32               `c:"llama_model_n_swa"`
	Classes       func(model handle) uint32              `c:"llama_model_n_cls_out"`

	Vocabulary func(model handle) handle `c:"llama_model_get_vocab"`
	Tokens     func(rules handle) int32  `c:"llama_vocab_n_tokens"`
	AddsBOS    func(rules handle) bool   `c:"llama_vocab_get_add_bos"`
	AddsEOS    func(rules handle) bool   `c:"llama_vocab_get_add_eos"`

	Tokenize func(rules handle, text *byte, n int32, ids *int32, room int32, a, b bool) int32 `c:"llama_tokenize"`

	Piece func(rules handle, id int32, to *byte, room, strip int32, special bool) int32 `c:"llama_token_to_piece"`

	ContextDefaults func() parameters                          `c:"llama_context_default_params"`
	NewContext      func(model handle, p parameters) handle    `c:"llama_init_from_model"`
	FreeContext     func(context handle)                       `c:"llama_free"`
	AttachThreads   func(context, one, many handle)            `c:"llama_attach_threadpool"`
	SetAbort        func(context handle, f uintptr, t *tensor) `c:"llama_set_abort_callback"`
	Decode          func(context handle, b batch) int32        `c:"llama_decode"`
	Synchronize     func(context handle)                       `c:"llama_synchronize"`
	Logits          func(context handle, i int32) *float32     `c:"llama_get_logits_ith"`
	Embedding       func(context handle, id int32) *float32    `c:"llama_get_embeddings_seq"`

	Steer func(context handle, v *float32, n uintptr, width, first, last int32) int32 `c:"llama_set_adapter_cvec"`

	Memory func(context handle) handle                         `c:"llama_get_memory"`
	Remove func(memory handle, slot, first, end int32) bool    `c:"llama_memory_seq_rm"`
	Copy   func(memory handle, slot, target, first, end int32) `c:"llama_memory_seq_cp"`
	First  func(memory handle, slot int32) int32               `c:"llama_memory_seq_pos_min"`
	Last   func(memory handle, slot int32) int32               `c:"llama_memory_seq_pos_max"`

	StateBytes func(context handle, slot int32, p part) uintptr `c:"llama_state_seq_get_size_ext"`

	GetState func(context handle, to *byte, n uintptr, slot int32, p part) uintptr `c:"llama_state_seq_get_data_ext"`
	SetState func(context handle, at *byte, n uintptr, slot int32, p part) uintptr `c:"llama_state_seq_set_data_ext"`

	LoadBackends func(folder string)                        `c:"ggml_backend_load_all_from_path"`
	Devices      func() uintptr                             `c:"ggml_backend_dev_count"`
	Device       func(index uintptr) handle                 `c:"ggml_backend_dev_get"`
	DeviceOfType func(kind int32) handle                    `c:"ggml_backend_dev_by_type"`
	DeviceType   func(device handle) int32                  `c:"ggml_backend_dev_type"`
	Description  func(device handle) string                 `c:"ggml_backend_dev_description"`
	DeviceMemory func(device handle, free, all *uintptr)    `c:"ggml_backend_dev_memory"`
	Registry     func(device handle) handle                 `c:"ggml_backend_dev_backend_reg"`
	RegistryName func(registry handle) string               `c:"ggml_backend_reg_name"`
	Procedure    func(of handle, name string) uintptr       `c:"ggml_backend_reg_get_proc_address"`
	HostBuffers  func() handle                              `c:"ggml_backend_cpu_buffer_type"`
	PoolDefaults func(p *[poolParameterBytes]byte, n int32) `c:"ggml_threadpool_params_init"`

	NewBackend  func(device handle, options uintptr) handle      `c:"ggml_backend_dev_init"`
	FreeBackend func(backend handle)                             `c:"ggml_backend_free"`
	Supports    func(backend handle, t *tensor) bool             `c:"ggml_backend_supports_op"`
	Compute     func(backend, graph handle) int32                `c:"ggml_backend_graph_compute"`
	Allocate    func(arena, backend handle) handle               `c:"ggml_backend_alloc_ctx_tensors"`
	FreeBuffer  func(buffer handle)                              `c:"ggml_backend_buffer_free"`
	IsOnHost    func(buffer handle) bool                         `c:"ggml_backend_buffer_is_host"`
	Write       func(t *tensor, p unsafe.Pointer, at, n uintptr) `c:"ggml_backend_tensor_set"`
	Read        func(t *tensor, p unsafe.Pointer, at, n uintptr) `c:"ggml_backend_tensor_get"`

	NewArena       func(p arenaParameters) handle                         `c:"ggml_init"`
	FreeArena      func(arena handle)                                     `c:"ggml_free"`
	TensorOverhead func() uintptr                                         `c:"ggml_tensor_overhead"`
	GraphOverhead  func(nodes uintptr, gradients bool) uintptr            `c:"ggml_graph_overhead_custom"`
	NewGraph       func(arena handle, nodes uintptr, grads bool) handle   `c:"ggml_new_graph_custom"`
	Expand         func(graph handle, t *tensor)                          `c:"ggml_build_forward_expand"`
	NewMatrix      func(arena handle, t int32, width, rows int64) *tensor `c:"ggml_new_tensor_2d"`
	Multiply       func(arena handle, weights, x *tensor) *tensor         `c:"ggml_mul_mat"`
	SetName        func(t *tensor, name string) *tensor                   `c:"ggml_set_name"`
	Bytes          func(t *tensor) uintptr                                `c:"ggml_nbytes"`
	OperationName  func(operation int32) string                           `c:"ggml_op_name"`

	// IsEmpty is only the address of one, for llama.cpp to call.
	IsEmpty uintptr `c:"ggml_is_empty"`
}

// processorCalls belong to the CPU's back end, which may be a library of its own.
type processorCalls struct {
	NewPool    func(p *[poolParameterBytes]byte) handle `c:"ggml_threadpool_new"`
	FreePool   func(pool handle)                        `c:"ggml_threadpool_free"`
	SetThreads func(backend handle, count int32)        `c:"ggml_backend_set_n_threads"`
	SetPool    func(backend, pool handle)               `c:"ggml_backend_cpu_set_threadpool"`
}

// finder returns the address of a C function, or 0.
type finder func(name string) uintptr

// bindAll fills a pointer to a struct of calls.
func bindAll(table any, find finder) error {
	for field, function := range reflect.ValueOf(table).Elem().Fields() {
		address := find(field.Tag.Get("c"))
		if address == 0 {
			return fmt.Errorf("it lacks the function %s", field.Tag.Get("c"))
		}
		if function.Kind() == reflect.Uintptr {
			function.SetUint(uint64(address))
		} else {
			bind(function.Addr().Interface(), address)
		}
	}
	return nil
}

// poolParameterBytes is more than a ggml_threadpool_params needs.
const poolParameterBytes = 4096

// batch is a llama_batch.
type batch struct {
	count     int32
	_         int32
	tokens    *int32
	_         uintptr
	positions *int32
	owners    *int32
	slots     **int32
	wanted    *bool
}

// arenaParameters is a ggml_init_params.
type arenaParameters struct {
	bytes   uintptr
	_       uintptr
	noAlloc bool
}

// tensor is a ggml_tensor.
type tensor struct {
	kind      int32
	buffer    handle
	shape     [4]int64
	strides   [4]uintptr
	operation int32
	_         [17]int32
	sources   [10]*tensor
	_         [2]uintptr
	data      *byte
	name      [64]byte
	_         [2]uintptr
}

// override is a llama_model_tensor_buft_override.
type override struct {
	pattern *byte
	buffers handle
}

func cString(text string) *byte { return &append([]byte(text), 0)[0] }

func goString(text *byte) string {
	length := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(text), length)) != 0 {
		length++
	}
	return string(unsafe.Slice(text, length))
}
