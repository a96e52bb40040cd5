package llamacpp

import (
	"fmt"
	"slices"
	"strings"
)

// These are ggml's types of device.
const (
	cpuType = iota
	gpuType
	integratedType
)

// GPU is one of llama.cpp's devices.
type GPU struct {
	// Kind is the back end's name in lower case, such as "metal", "vulkan", "rocm" or "cuda".
	Kind string
	// Index counts the GPUs of that kind.
	Index            int
	Name             string
	Bytes, FreeBytes int64
	Integrated       bool
}

func (g GPU) String() string { return fmt.Sprintf("%s:%d", g.Kind, g.Index) }

// GPUs lists the library's.
func GPUs() ([]GPU, error) {
	if err := Load(""); err != nil {
		return nil, err
	}
	gpus, _ := listGPUs()
	return gpus, nil
}

func listGPUs() (gpus []GPU, devices []handle) {
	counts := map[string]int{}
	for i := range lib.Devices() {
		device := lib.Device(i)
		if t := lib.DeviceType(device); t != gpuType && t != integratedType {
			continue
		}
		kind := strings.Replace(strings.ToLower(lib.RegistryName(lib.Registry(device))), "mtl", "metal", 1)
		var free, all uintptr
		lib.DeviceMemory(device, &free, &all)
		gpus = append(gpus, GPU{
			Kind: kind, Index: counts[kind], Name: lib.Description(device), Bytes: int64(all), FreeBytes: int64(free),
			Integrated: lib.DeviceType(device) == integratedType,
		})
		devices = append(devices, device)
		counts[kind]++
	}
	return gpus, devices
}

// handlesOf returns those of some GPUs, and a 0 after them.
func handlesOf(wanted ...GPU) ([]handle, error) {
	if wanted == nil { // listing them would wake them up
		return []handle{0}, nil
	}
	gpus, devices := listGPUs()
	var handles []handle
	for _, gpu := range wanted {
		i := slices.IndexFunc(gpus, func(g GPU) bool { return g.String() == gpu.String() })
		if i < 0 {
			return nil, fmt.Errorf("llama.cpp has no device %s", gpu)
		}
		handles = append(handles, devices[i])
	}
	return append(handles, 0), nil
}
