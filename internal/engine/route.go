package engine

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/job"
)

// The values of job.Settings.Engine, besides "auto".
const (
	Own   = "zq"
	Llama = "llama"
)

// Route is where some settings send any model.
type Route struct {
	// Engine is Own, Llama, or "auto" if that depends on the model.
	Engine string
	// GPUs are llama.cpp's, if any are to be used. Blocks has the number that --device-map gives each, or is nil.
	GPUs   []llamacpp.GPU
	Blocks []int
}

// DeviceNames returns those of the GPUs, or "".
func (r Route) DeviceNames() string {
	var names []string
	for _, g := range r.GPUs {
		names = append(names, g.Name)
	}
	return strings.Join(names, ", ")
}

// wish is the settings that choose an engine, as far as they can be checked without a library.
type wish struct {
	job.Settings
	gpu.Choice
	engine string
	// forLlama is a flag that only llama.cpp can hold, or "".
	forLlama string
}

func wishOf(s job.Settings) (w wish, err error) {
	w.Settings = s
	w.Choice, err = gpu.Parse(s)
	if err != nil {
		return w, err
	}
	w.engine, err = usageerr.Choice("--engine", cmp.Or(s.Engine, "auto"), "auto", Own, Llama)
	if err == nil && s.SplitMode != "" {
		w.SplitMode, err = usageerr.Choice("--split-mode", s.SplitMode, llamacpp.SplitModes...)
	}
	splitsMatrices := w.SplitMode == "row" || w.SplitMode == "tensor"
	switch {
	case err != nil:
		return w, err
	case splitsMatrices && (w.Kind == "cpu" || !w.wantsGPU()):
		return w, usageerr.Errorf("--split-mode %s shares a model among GPUs, and none is to be used: leave it out",
			w.SplitMode)
	case w.SplitMode == "none" && len(w.Numbers()) != 1:
		return w, usageerr.Errorf("--split-mode none takes one GPU, and --device-map names more: leave out one of them")
	case slices.Contains(gpu.LlamaKinds, w.Kind):
		w.forLlama = "--device " + w.Kind
	case splitsMatrices:
		w.forLlama = "--split-mode " + w.SplitMode
	case s.CPUMoE && w.Kind != "cpu":
		w.forLlama = "--cpu-moe"
	}
	if w.engine == Own && w.forLlama != "" {
		return w, usageerr.Errorf("--engine zq does not run with %s: leave out one of them", w.forLlama)
	}
	if w.engine == Llama {
		w.forLlama = cmp.Or(w.forLlama, "--engine llama")
	}
	return w, nil
}

func (w wish) wantsGPU() bool { return w.GPULayers == nil || *w.GPULayers > 0 }

// CheckSettings is RouteOf's error. It loads llama.cpp only if the settings ask for it.
func CheckSettings(s job.Settings) error {
	w, err := wishOf(s)
	if err == nil && (w.forLlama != "" || s.LlamaLibrary != "") {
		_, err = RouteOf(s)
	}
	return err
}

// RouteOf checks that the settings' engine and device go together, and are here.
func RouteOf(s job.Settings) (Route, error) {
	w, err := wishOf(s)
	if err == nil && s.LlamaLibrary != "" {
		err = llamacpp.Load(s.LlamaLibrary)
	}
	switch {
	case err != nil:
		return Route{}, err
	case w.forLlama != "":
		r, err := w.llamaRoute()
		if err != nil {
			return Route{}, fmt.Errorf("%s cannot be used: %w", w.forLlama, err)
		}
		return r, nil
	case w.Kind == "cuda":
		return Route{Engine: Own}, nil
	case w.Kind == "auto" && w.engine != Own && runtime.GOOS == "darwin" && runtime.GOARCH == "arm64":
		if r, err := w.llamaRoute(); err == nil && r.GPUs != nil {
			return r, nil
		}
	}
	return Route{Engine: w.engine}, nil
}

// llamaRoute finds the GPUs among llama.cpp's. Under "auto" there may be none.
func (w wish) llamaRoute() (Route, error) {
	r := Route{Engine: Llama}
	if err := llamacpp.Load(w.LlamaLibrary); err != nil || w.Kind == "cpu" {
		return r, err
	}
	all, err := llamacpp.GPUs()
	kind := w.Kind
	if kind == "auto" && all != nil { // the first that has memory of its own, as llama.cpp chooses
		kind = all[max(0, slices.IndexFunc(all, func(g llamacpp.GPU) bool { return !g.Integrated }))].Kind
	}
	all = slices.DeleteFunc(all, func(g llamacpp.GPU) bool { return g.Kind != kind })
	needsOne := w.Kind != "auto" || w.SplitMode == "row" || w.SplitMode == "tensor"
	if err == nil && len(all) == 0 && needsOne {
		err = fmt.Errorf("%s finds no such GPU: install its driver, or name a build that has its back end "+
			"with --llama-lib", llamacpp.Describe())
	}
	if err != nil || len(all) == 0 || !w.wantsGPU() {
		return r, err
	}
	if w.Numbers() == nil {
		r.GPUs = all
	}
	for _, share := range w.Numbers() {
		if share.Index >= len(all) {
			return r, fmt.Errorf(`there is no %s:%d among the %d that "zq info --devices" lists`,
				kind, share.Index, len(all))
		}
		r.GPUs = append(r.GPUs, all[share.Index])
		if share.Layers > 0 {
			r.Blocks = append(r.Blocks, share.Layers)
		}
	}
	return r, nil
}

// OwnFirst returns settings for work that zq's engine does better: llama.cpp's GPUs are then used only if
// they were asked for.
func OwnFirst(s job.Settings) job.Settings {
	if w, err := wishOf(s); err == nil && w.forLlama == "" && w.Kind == "auto" && runtime.GOOS == "darwin" {
		s.Device = "cpu"
	}
	return s
}

// Only returns settings for one engine, on the CPU if the device is the other's.
func Only(name string, s job.Settings) job.Settings {
	s.Engine = name
	if _, err := RouteOf(s); err != nil {
		s.Device, s.SplitMode = "cpu", ""
	}
	return s
}
