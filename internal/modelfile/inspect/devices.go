package inspect

import (
	"fmt"
	"runtime"
	"strings"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

// Device is one place to compute, or with a Problem one that cannot be used.
type Device struct {
	// Device is as --device takes it.
	Device    string `json:"device"`
	Name      string `json:"name"`
	Kernels   string `json:"kernels,omitempty"`
	Bytes     int64  `json:"bytes,omitempty"`
	FreeBytes int64  `json:"free_bytes,omitempty"`
	Problem   string `json:"problem,omitempty"`
}

// Devices lists the processor and the GPUs, each of which it checks.
func Devices(s job.Settings) []Device {
	pool := parallel.NewPool(s.Threads)
	defer pool.Close()
	threads := fmt.Sprintf("%d threads", pool.Threads())
	found := []Device{{Device: "cpu", Name: threads, Kernels: simd.Current().String()}}
	if runtime.GOOS != "darwin" {
		found = append(found, cudaDevices()...)
	}
	return append(found, llamaDevices(s)...)
}

// llamaDevices are the second engine's: its CPU, and then its GPUs.
func llamaDevices(s job.Settings) []Device {
	if err := llamacpp.Load(s.LlamaLibrary); err != nil {
		if runtime.GOOS == "darwin" {
			return []Device{{Device: "metal", Problem: err.Error()}}
		}
		return []Device{{Device: "vulkan", Problem: err.Error()}}
	}
	found := []Device{{Device: "cpu", Name: llamacpp.Describe(), Kernels: "ggml"}}
	gpus, _ := llamacpp.GPUs() // it is loaded
	for _, g := range gpus {
		name := strings.Replace(g.String(), "metal:0", "metal", 1)
		found = append(found, Device{
			Device: name, Name: g.Name, Kernels: "ggml", Bytes: g.Bytes, FreeBytes: g.FreeBytes,
		})
	}
	return found
}

func cudaDevices() (found []Device) {
	driver, err := cuda.Load()
	if err != nil {
		return append(found, Device{Device: "cuda", Problem: err.Error()})
	}
	for _, device := range driver.GPUs {
		d := Device{
			Device: fmt.Sprint("cuda:", device.Index), Name: device.Name + ", CUDA " + driver.Version,
			Kernels: gpu.Arithmetic(device), Bytes: device.Bytes,
		}
		_, err = engine.GPUs(job.Settings{Device: d.Device})
		if err == nil {
			d.FreeBytes, err = device.FreeBytes()
		}
		if err != nil {
			d.Problem = err.Error()
		}
		found = append(found, d)
	}
	return found
}
