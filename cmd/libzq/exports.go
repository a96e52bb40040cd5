package main

// #include <stdlib.h>
// #include "zq.h"
import "C"

import (
	"time"
	"unsafe"
)

// Go copies the environment once, and so would miss what the host program sets later.
func init() {
	getenv = func(name string) string {
		key := C.CString(name)
		defer C.free(unsafe.Pointer(key))
		return C.GoString(C.getenv(key))
	}
}

//export zq_start
func zq_start(request *C.char) C.uint64_t { return C.uint64_t(start(C.GoString(request))) }

//export zq_next
func zq_next(call C.uint64_t, milliseconds C.int32_t) *C.char {
	if event := next(uint64(call), time.Duration(milliseconds)*time.Millisecond); event != "" {
		return C.CString(event)
	}
	return nil
}

//export zq_end
func zq_end(call C.uint64_t) { end(uint64(call)) }

//export zq_free
func zq_free(event *C.char) { C.free(unsafe.Pointer(event)) }
