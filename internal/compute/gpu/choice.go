package gpu

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/job"
)

// LlamaKinds are the devices that only llama.cpp drives.
var LlamaKinds = []string{"metal", "vulkan", "rocm"}

// Choice is what a user's settings ask for.
type Choice struct {
	// Kind is "auto", "cpu", "cuda" or one of LlamaKinds.
	Kind   string
	shares []Share // nil for every GPU
}

// Share is a GPU, and the number of blocks that it was given, or 0.
type Share struct {
	GPU    *cuda.GPU
	Layers int
	Index  int
}

// Parse reads the settings, and touches no driver.
func Parse(s job.Settings) (c Choice, err error) {
	kind, number, numbered := strings.Cut(strings.ToLower(strings.TrimSpace(cmp.Or(s.Device, "cpu"))), ":")
	index, err := strconv.ParseUint(cmp.Or(number, "0"), 10, 16)
	isGPU := kind == "cuda" || slices.Contains(LlamaKinds, kind)
	if err != nil || numbered && (!isGPU || number == "") || !isGPU && kind != "auto" && kind != "cpu" {
		return c, usageerr.Errorf("--device is %q, but must be auto, cpu, cuda, metal, vulkan or rocm, "+
			"or a GPU with its number, such as cuda:1", s.Device)
	}
	if s.GPULayers != nil && *s.GPULayers < 0 {
		return c, usageerr.Errorf("--gpu-layers is %d, but must be 0 or more", *s.GPULayers)
	}
	c.Kind = kind
	switch text := strings.ToLower(strings.TrimSpace(strings.Join(s.DeviceMap, ","))); {
	case text == "" && !numbered && s.SplitMode != "" && !strings.EqualFold(s.SplitMode, "none"):
		// As in llama.cpp, a way to split asks for all.
	case text == "" || numbered:
		c.shares = []Share{{Index: int(index)}}
	case text != "auto" && text != "all":
		c.shares = parseMap(text, strings.NewReplacer("auto", "cuda", "cpu", "cuda").Replace(kind))
		if c.shares == nil {
			err = usageerr.Errorf("--device-map is %q, but must be auto, different GPUs such as 0,1, "+
				"or each with its number of blocks, such as 0:20,1:12", text)
		}
	}
	return c, err
}

// Numbers returns the shares without their GPUs, or nil for all that there are.
func (c Choice) Numbers() []Share { return c.shares }

// parseMap returns nil for a text that it cannot read.
func parseMap(text, kind string) (shares []Share) {
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ';' || r == ' ' }) {
		gpu, count, counted := strings.Cut(strings.TrimPrefix(part, kind+":"), ":")
		index, err := strconv.ParseUint(gpu, 10, 16)
		layers, _ := strconv.ParseUint(count, 10, 16) // 0 is refused too
		clashes := func(s Share) bool { return s.Index == int(index) || counted != (s.Layers > 0) }
		if err != nil || counted && layers == 0 || slices.ContainsFunc(shares, clashes) {
			return nil
		}
		shares = append(shares, Share{Index: int(index), Layers: int(layers)})
	}
	return shares
}

// Usable returns why the kernels cannot run on a GPU, or nil.
func Usable(gpu *cuda.GPU) error {
	if gpu.Major < 8 {
		return fmt.Errorf("%s has compute capability %d.%d, and zq needs 8.0 (Ampere) or later",
			gpu, gpu.Major, gpu.Minor)
	}
	return nil
}

// GPUs returns those that were chosen, in order.
func (c Choice) GPUs() ([]Share, error) {
	driver, err := cuda.Load()
	if err != nil {
		return nil, err
	}
	shares := slices.Clone(c.shares)
	for index := 0; c.shares == nil && index < max(1, len(driver.GPUs)); index++ {
		shares = append(shares, Share{Index: index})
	}
	for i, s := range shares {
		if s.Index >= len(driver.GPUs) {
			return nil, fmt.Errorf(`there is no cuda:%d among the %d GPUs that "zq info --devices" lists`,
				s.Index, len(driver.GPUs))
		}
		shares[i].GPU = driver.GPUs[s.Index]
		if err := Usable(shares[i].GPU); err != nil {
			return nil, err
		}
	}
	return shares, nil
}

// Arithmetic names what the bits of a GPU's results depend on.
func Arithmetic(gpu *cuda.GPU) string { return fmt.Sprintf("sm_%d%d", gpu.Major, gpu.Minor) }

// Flags returns those that give another zq the same settings. It names only what is not a flag's default.
func Flags(s job.Settings) (flags []string) {
	if !strings.EqualFold(s.Device, "auto") {
		flags = append(flags, "--device="+cmp.Or(s.Device, "cpu"))
	}
	if !strings.EqualFold(cmp.Or(s.Engine, "auto"), "auto") {
		flags = append(flags, "--engine="+s.Engine)
	}
	if s.GPULayers != nil {
		flags = append(flags, fmt.Sprint("--gpu-layers=", *s.GPULayers))
	}
	if s.LlamaLibrary != "" {
		flags = append(flags, "--llama-lib="+s.LlamaLibrary)
	}
	if s.SplitMode != "" {
		flags = append(flags, "--split-mode="+s.SplitMode)
	}
	if s.CPUMoE {
		flags = append(flags, "--cpu-moe")
	}
	if s.CPUOffload {
		flags = append(flags, "--cpu-offload")
	}
	if len(s.DeviceMap) > 0 {
		flags = append(flags, "--device-map="+strings.Join(s.DeviceMap, ","))
	}
	return flags
}
