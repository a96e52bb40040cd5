package cuda

import (
	"errors"
	"runtime"
	"unsafe"
)

// Stream is a queue of work on a GPU. Several goroutines may copy through one, but only one may launch.
type Stream struct {
	gpu    *GPU
	handle uintptr

	// A launch's arguments lie here, where the driver is given pointers to pointers to them.
	arguments     [64]uint64
	argumentBytes uintptr
	extra         [5]uintptr
	config        launchConfig
	overlap       launchAttribute
}

// NewStream returns one that waits for no other.
func (c *GPU) NewStream() (*Stream, error) {
	const nonBlocking, bufferPointer, bufferSize = 1, 1, 2
	s := &Stream{gpu: c}
	s.extra = [5]uintptr{
		bufferPointer, uintptr(unsafe.Pointer(&s.arguments)),
		bufferSize, uintptr(unsafe.Pointer(&s.argumentBytes)),
	}
	err := c.call(createStream, uintptr(unsafe.Pointer(&s.handle)), nonBlocking)
	s.config.stream = s.handle
	if c.overlaps {
		s.overlap = launchAttribute{id: programmaticSerialization, value: [8]uint64{1}}
		s.config.attributes, s.config.attributeCount = uintptr(unsafe.Pointer(&s.overlap)), 1
	}
	return s, err
}

// Close releases the stream.
func (s *Stream) Close() error { return s.gpu.call(destroyStream, s.handle) }

// Wait returns when all the work so far is done.
func (s *Stream) Wait() error { return s.gpu.call(synchronizeStream, s.handle) }

// Upload copies to the GPU, and waits.
func (s *Stream) Upload(to Address, from []byte) error {
	defer runtime.KeepAlive(from)
	err := s.gpu.call(copyToDevice, uintptr(to), uintptr(unsafe.Pointer(unsafe.SliceData(from))),
		uintptr(len(from)), s.handle)
	return errors.Join(err, s.Wait())
}

// Download copies from the GPU, and waits.
func (s *Stream) Download(to []byte, from Address) error {
	defer runtime.KeepAlive(to)
	err := s.gpu.call(copyToHost, uintptr(unsafe.Pointer(unsafe.SliceData(to))),
		uintptr(from), uintptr(len(to)), s.handle)
	return errors.Join(err, s.Wait())
}

// Clear sets bytes to zero.
func (s *Stream) Clear(at Address, bytes int) error {
	return s.gpu.call(setBytes, uintptr(at), 0, uintptr(bytes), s.handle)
}

// Shape is that of a launch.
type Shape struct {
	Grid                 [3]int
	Threads, SharedBytes int
}

// These are CUlaunchConfig and CUlaunchAttribute.
type (
	launchConfig struct {
		grid, block        [3]uint32
		sharedBytes        uint32
		stream, attributes uintptr
		attributeCount     uint32
	}
	launchAttribute struct {
		id    uint32
		value [8]uint64
	}
)

// Launch queues a kernel whose one parameter has the given bytes.
func (s *Stream) Launch(f Function, shape Shape, arguments []byte) error {
	buffer := unsafe.Slice((*byte)(unsafe.Pointer(&s.arguments)), unsafe.Sizeof(s.arguments))
	s.argumentBytes = uintptr(copy(buffer, arguments))
	s.config.grid = [3]uint32{uint32(shape.Grid[0]), uint32(shape.Grid[1]), uint32(shape.Grid[2])}
	s.config.block, s.config.sharedBytes = [3]uint32{uint32(shape.Threads), 1, 1}, uint32(shape.SharedBytes)
	return s.gpu.call(launchKernel, uintptr(unsafe.Pointer(&s.config)), uintptr(f), 0,
		uintptr(unsafe.Pointer(&s.extra)))
}

// Graph is launches that are queued again with one call.
type Graph uintptr

// Capture records the launches that record makes, in place of running them. It must not copy or wait.
func (s *Stream) Capture(record func()) (g Graph, err error) {
	const relaxed = 2 // other threads may allocate meanwhile, and this goroutine may change its own
	if err := s.gpu.call(beginCapture, s.handle, relaxed); err != nil {
		return 0, err
	}
	record()
	var captured uintptr
	if err := s.gpu.call(endCapture, s.handle, uintptr(unsafe.Pointer(&captured))); err != nil {
		return 0, err
	}
	err = s.gpu.call(instantiateGraph, uintptr(unsafe.Pointer(&g)), captured, 0)
	return g, errors.Join(err, s.gpu.call(destroyGraph, captured))
}

// Replay queues a graph.
func (s *Stream) Replay(g Graph) error { return s.gpu.call(launchGraph, uintptr(g), s.handle) }

// Forget releases a graph.
func (s *Stream) Forget(g Graph) error { return s.gpu.call(destroyInstance, uintptr(g)) }
