package matmul

import "unsafe"

const (
	cacheLine = 64
	hugePage  = 2 << 20
)

// Allocate returns zeroed bytes that start on a cache line, in huge pages where it can.
func Allocate(size int) []byte {
	data := make([]byte, size+cacheLine)
	if size >= hugePage {
		adviseHugePages(data)
	}
	return alignUp(data, cacheLine)[:size:size]
}

func alignUp(data []byte, alignment uintptr) []byte {
	return data[-address(data)%alignment:]
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// Grow returns a buffer of count floats, reusing the given one if it is large
// enough. The contents are not kept.
func Grow(buffer []float32, count int) []float32 { return grow(buffer, count) }

func grow[T any](buffer []T, count int) []T {
	if cap(buffer) < count {
		return view[T](Allocate(count * int(unsafe.Sizeof(buffer[0]))))
	}
	return buffer[:count]
}

// view reads a slice of numbers as one of another size.
func view[To, From any](s []From) []To {
	var to To
	count := len(s) * int(unsafe.Sizeof(s[0])) / int(unsafe.Sizeof(to))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), count)
}
