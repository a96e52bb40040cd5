package llamacpp

import (
	"slices"
	"strings"
	"unsafe"

	"github.com/zenlm/zq/gguf"
)

// watching is a Watcher with its buffers.
type watching struct {
	*Watcher
	inputs        [][]float32
	data, choices []byte
	over          bool
}

// watch is asked whether a product is wanted, and then called again once that is computed.
func (w *watching) watch(product *tensor, ask bool) bool {
	weights, x := product.sources[0], product.sources[1]
	name := goString(&weights.name[0])
	if parts := strings.Split(name, "#"); len(parts) == 3 { // a copy on another device
		name = parts[1]
	}
	if ask || w.over {
		return !w.over && x.kind == int32(gguf.F32) && x.strides[0] == 4 && x.shape[3] == 1 && w.Wants(name)
	}
	groups, data := int(weights.shape[2]), contents(x, &w.data)
	w.inputs = slices.Grow(w.inputs[:0], groups)[:groups]
	for i := range w.inputs {
		w.inputs[i] = w.inputs[i][:0]
	}
	take := func(group, row, plane int) {
		start := (*float32)(unsafe.Pointer(&data[row*int(x.strides[1])+plane*int(x.strides[2])]))
		w.inputs[group] = append(w.inputs[group], unsafe.Slice(start, x.shape[0])...)
	}
	if product.operation == lib.plainProduct {
		for plane := range int(x.shape[2]) {
			for row := range int(x.shape[1]) {
				take(plane*groups/int(x.shape[2]), row, plane)
			}
		}
	} else { // ids is [tokens][used], and x has a row for each token or for each of its experts
		ids := product.sources[2]
		choices := contents(ids, &w.choices)
		for token := range int(ids.shape[1]) {
			for used := range int(ids.shape[0]) {
				expert := *(*int32)(unsafe.Pointer(&choices[token*int(ids.strides[1])+used*int(ids.strides[0])]))
				take(int(expert), used%int(x.shape[1]), token)
			}
		}
	}
	w.over = !w.See(Product{name, uintptr(unsafe.Pointer(x)), w.inputs})
	return !w.over
}

// contents returns a tensor's bytes, through a buffer if they are on a device.
func contents(t *tensor, buffer *[]byte) []byte {
	size := int(lib.Bytes(t))
	if size == 0 || lib.IsOnHost(t.buffer) {
		return unsafe.Slice(t.data, size)
	}
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	lib.Read(t, unsafe.Pointer(&(*buffer)[0]), 0, uintptr(size))
	return *buffer
}
