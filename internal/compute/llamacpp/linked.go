//go:build llama

package llamacpp

// #cgo CXXFLAGS: -std=c++17 -DNDEBUG
// #include <stdint.h>
// uintptr_t zq_linked_call(const char *name);
import "C"

import (
	"unsafe"

	_ "github.com/ollama/ollama/llama/llama.cpp/src" // the code behind llama.h
)

// Linked says whether this program has a llama.cpp of its own.
const Linked = true

func linkedCall(name string) uintptr {
	return uintptr(C.zq_linked_call((*C.char)(unsafe.Pointer(cString(name)))))
}
