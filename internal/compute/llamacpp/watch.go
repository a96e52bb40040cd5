//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"runtime/cgo"
	"slices"
	"strings"
	"unsafe"
)

// watching is a Watcher with its buffers.
type watching struct {
	*Watcher
	inputs        [][]float32
	data, choices []byte
	over          bool
}

// zqWatch is asked whether a product is wanted, and then called again once that is computed.
//
//export zqWatch
func zqWatch(handle C.uintptr_t, product *C.struct_ggml_tensor, ask C.bool) C.bool {
	w := cgo.Handle(handle).Value().(*watching)
	weights, x := product.src[0], product.src[1]
	name := C.GoString(&weights.name[0])
	if parts := strings.Split(name, "#"); len(parts) == 3 { // a copy on another device
		name = parts[1]
	}
	if bool(ask) || w.over {
		return C.bool(!w.over && x._type == C.GGML_TYPE_F32 && x.nb[0] == 4 && x.ne[3] == 1 && w.Wants(name))
	}
	groups, data := int(weights.ne[2]), contents(x, &w.data)
	w.inputs = slices.Grow(w.inputs[:0], groups)[:groups]
	for i := range w.inputs {
		w.inputs[i] = w.inputs[i][:0]
	}
	take := func(group, row, plane int) {
		start := (*float32)(unsafe.Pointer(&data[row*int(x.nb[1])+plane*int(x.nb[2])]))
		w.inputs[group] = append(w.inputs[group], unsafe.Slice(start, x.ne[0])...)
	}
	if product.op == C.GGML_OP_MUL_MAT {
		for plane := range int(x.ne[2]) {
			for row := range int(x.ne[1]) {
				take(plane*groups/int(x.ne[2]), row, plane)
			}
		}
	} else { // ids is [tokens][used], and x has a row for each token or for each of its experts
		ids := product.src[2]
		choices := contents(ids, &w.choices)
		for token := range int(ids.ne[1]) {
			for used := range int(ids.ne[0]) {
				expert := *(*int32)(unsafe.Pointer(&choices[token*int(ids.nb[1])+used*int(ids.nb[0])]))
				take(int(expert), used%int(x.ne[1]), token)
			}
		}
	}
	w.over = !w.See(Product{name, uintptr(unsafe.Pointer(x)), w.inputs})
	return C.bool(!w.over)
}

// contents returns a tensor's bytes, through a buffer if they are on a device.
func contents(t *C.struct_ggml_tensor, buffer *[]byte) []byte {
	size := int(C.ggml_nbytes(t))
	if size == 0 || C.ggml_backend_buffer_is_host(t.buffer) {
		return unsafe.Slice((*byte)(t.data), size)
	}
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	C.ggml_backend_tensor_get(t, unsafe.Pointer(&(*buffer)[0]), 0, C.size_t(size))
	return *buffer
}
