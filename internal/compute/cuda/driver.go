// Package cuda calls NVIDIA's driver, which it loads at run time, so the build needs no cgo.
package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

// oldestDriver is the first that takes the kernels' PTX, which is of CUDA 12.1.
const (
	oldestVersion = 12010
	oldestDriver  = "530"
)

// entry is one of the driver's functions.
type entry struct {
	name    string
	address uintptr
}

var entries []*entry

func declare(name string) *entry {
	entries = append(entries, &entry{name: name})
	return entries[len(entries)-1]
}

var (
	initialize        = declare("cuInit")
	driverVersion     = declare("cuDriverGetVersion")
	errorName         = declare("cuGetErrorName")
	deviceCount       = declare("cuDeviceGetCount")
	deviceGet         = declare("cuDeviceGet")
	deviceName        = declare("cuDeviceGetName")
	deviceAttribute   = declare("cuDeviceGetAttribute")
	deviceMemory      = declare("cuDeviceTotalMem_v2")
	retainContext     = declare("cuDevicePrimaryCtxRetain")
	setContext        = declare("cuCtxSetCurrent")
	memoryInfo        = declare("cuMemGetInfo_v2")
	allocate          = declare("cuMemAlloc_v2")
	free              = declare("cuMemFree_v2")
	copyToDevice      = declare("cuMemcpyHtoDAsync_v2")
	copyToHost        = declare("cuMemcpyDtoHAsync_v2")
	setBytes          = declare("cuMemsetD8Async")
	createStream      = declare("cuStreamCreate")
	destroyStream     = declare("cuStreamDestroy_v2")
	synchronizeStream = declare("cuStreamSynchronize")
	loadModule        = declare("cuModuleLoadData")
	findFunction      = declare("cuModuleGetFunction")
	setAttribute      = declare("cuFuncSetAttribute")
	allocatePinned    = declare("cuMemAllocHost_v2")
	freePinned        = declare("cuMemFreeHost")
	launchKernel      = declare("cuLaunchKernelEx")
	beginCapture      = declare("cuStreamBeginCapture_v2")
	endCapture        = declare("cuStreamEndCapture")
	instantiateGraph  = declare("cuGraphInstantiateWithFlags")
	launchGraph       = declare("cuGraphLaunch")
	destroyGraph      = declare("cuGraphDestroy")
	destroyInstance   = declare("cuGraphExecDestroy")
)

// ErrOutOfMemory is wrapped by the errors of calls that found too little.
var ErrOutOfMemory = errors.New("out of memory")

// call keeps in place whatever is converted from a pointer in its own argument list.
//
//go:uintptrescapes
func (e *entry) call(arguments ...uintptr) error {
	const outOfMemory = 2
	switch result := uint32(invoke(e.address, arguments...)); result {
	case 0:
		return nil
	case outOfMemory:
		return fmt.Errorf("%s: %w", e.name, ErrOutOfMemory)
	default:
		var name *byte
		invoke(errorName.address, uintptr(result), uintptr(unsafe.Pointer(&name)))
		length := 0
		for name != nil && *(*byte)(unsafe.Add(unsafe.Pointer(name), length)) != 0 {
			length++
		}
		err := fmt.Errorf("%s gives error %d %s", e.name, result, unsafe.String(name, length))
		reportIfFatal(result, err)
		return err
	}
}

// GPU is one GPU. Its methods are safe for concurrent use.
type GPU struct {
	Index        int
	Name         string
	Bytes        int64
	Major, Minor int // the compute capability
	Processors   int
	// SharedBytes is the most shared memory that a block can have.
	SharedBytes int
	// SlabBytes is how much a queue should take from the driver at a time. With 0 each allocation is
	// the driver's, whose bounds a checking tool knows.
	SlabBytes int

	// overlaps says that a kernel starts before the one ahead of it ends.
	overlaps  bool
	context   func() (uintptr, error)
	mutex     sync.Mutex
	modules   map[string]uintptr
	functions map[string]Function
}

// Driver is what was found.
type Driver struct {
	// Version is the latest CUDA that it runs, such as "12.4".
	Version string
	GPUs    []*GPU
}

// ErrNoDriver is wrapped by the error for a machine without a driver, as most are.
var ErrNoDriver = errors.New("there is no NVIDIA driver")

// Load finds the driver and its GPUs, once.
var Load = sync.OnceValues(func() (*Driver, error) {
	find, err := openLibrary()
	if err != nil {
		return nil, err
	}
	var version, count int32
	for _, e := range entries {
		e.address, err = find(e.name)
		if err != nil {
			return nil, fmt.Errorf("the NVIDIA driver lacks %s: install version %s or later", e.name, oldestDriver)
		}
	}
	if err := initialize.call(0); err != nil {
		return nil, fmt.Errorf("the NVIDIA driver finds no GPU that it can use (%w): see what nvidia-smi says", err)
	}
	if err := driverVersion.call(uintptr(unsafe.Pointer(&version))); err != nil {
		return nil, err
	}
	if err := deviceCount.call(uintptr(unsafe.Pointer(&count))); err != nil {
		return nil, err
	}
	d := &Driver{Version: fmt.Sprintf("%d.%d", version/1000, version%1000/10)}
	if version < oldestVersion {
		return nil, fmt.Errorf("the NVIDIA driver is for CUDA %s: install version %s or later", d.Version, oldestDriver)
	}
	for index := range int(count) {
		gpu, err := describe(index)
		if err != nil {
			return nil, err
		}
		gpu.overlaps = gpu.Major >= overlapMajor && version >= overlapVersion
		d.GPUs = append(d.GPUs, gpu)
	}
	return d, nil
})

func describe(index int) (*GPU, error) {
	const processors, major, minor, shared = 16, 75, 76, 97
	var device int32
	var name [256]byte
	c := &GPU{Index: index, SlabBytes: 64 << 20, modules: map[string]uintptr{}, functions: map[string]Function{}}
	err := deviceGet.call(uintptr(unsafe.Pointer(&device)), uintptr(index))
	wanted := map[uintptr]*int{processors: &c.Processors, major: &c.Major, minor: &c.Minor, shared: &c.SharedBytes}
	for attribute, to := range wanted {
		var value int32
		err = errors.Join(err, deviceAttribute.call(uintptr(unsafe.Pointer(&value)), attribute, uintptr(device)))
		*to = int(value)
	}
	err = errors.Join(err, deviceName.call(uintptr(unsafe.Pointer(&name)), uintptr(len(name)-1), uintptr(device)),
		deviceMemory.call(uintptr(unsafe.Pointer(&c.Bytes)), uintptr(device)))
	for i := 0; name[i] != 0; i++ {
		c.Name = string(name[:i+1])
	}
	c.context = sync.OnceValues(func() (context uintptr, err error) {
		err = retainContext.call(uintptr(unsafe.Pointer(&context)), uintptr(device))
		return context, err
	})
	return c, err
}

func (c *GPU) String() string { return fmt.Sprintf("cuda:%d (%s)", c.Index, c.Name) }

// call makes a call in the GPU's context, which belongs to a thread and not to a goroutine.
//
//go:uintptrescapes
func (c *GPU) call(e *entry, arguments ...uintptr) error {
	context, err := c.context()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := setContext.call(context); err != nil {
		return err
	}
	return e.call(arguments...)
}

// Address is a place in a GPU's memory.
type Address uint64

// FreeBytes returns how much memory no process has taken.
func (c *GPU) FreeBytes() (bytes int64, err error) {
	var total int64
	err = c.call(memoryInfo, uintptr(unsafe.Pointer(&bytes)), uintptr(unsafe.Pointer(&total)))
	return bytes, err
}

// Allocate returns memory whose contents are undefined.
func (c *GPU) Allocate(bytes int) (a Address, err error) {
	err = c.call(allocate, uintptr(unsafe.Pointer(&a)), uintptr(bytes))
	return a, err
}

// Free releases what Allocate returned. No stream may still need it.
func (c *GPU) Free(a Address) error { return c.call(free, uintptr(a)) }

// AllocatePinned returns host memory that copies reach at the bus's full speed.
func (c *GPU) AllocatePinned(bytes int) ([]byte, error) {
	var start *byte
	if err := c.call(allocatePinned, uintptr(unsafe.Pointer(&start)), uintptr(bytes)); err != nil {
		return nil, err
	}
	return unsafe.Slice(start, bytes), nil
}

// FreePinned releases what AllocatePinned returned.
func (c *GPU) FreePinned(memory []byte) error {
	return c.call(freePinned, uintptr(unsafe.Pointer(&memory[0])))
}

// Function is a kernel on one GPU.
type Function uintptr

// Function returns a kernel. The first of a module has the driver compile the PTX that read returns.
func (c *GPU) Function(module, name string, read func(module string) ([]byte, error)) (f Function, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	f = c.functions[name]
	if f != 0 {
		return f, nil
	}
	handle := c.modules[module]
	if handle == 0 {
		ptx, err := read(module)
		if err == nil {
			ptx = append(c.fit(ptx), 0)
			err = c.call(loadModule, uintptr(unsafe.Pointer(&handle)), uintptr(unsafe.Pointer(&ptx[0])))
		}
		if err != nil {
			return 0, err
		}
		c.modules[module] = handle
	}
	err = c.call(findFunction, uintptr(unsafe.Pointer(&f)), handle,
		uintptr(unsafe.Pointer(&[]byte(name + "\x00")[0])))
	if err == nil {
		const mostDynamicShared = 8
		err = c.call(setAttribute, uintptr(f), mostDynamicShared, uintptr(c.SharedBytes))
	}
	if err == nil {
		c.functions[name] = f
	}
	return f, err
}
