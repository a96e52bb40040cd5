package llamacpp

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"
)

// SplitModes are the ways to share a model among GPUs, in the order of llama.cpp's numbers.
var SplitModes = []string{"none", "layer", "row", "tensor"}

const (
	// maxGPUs is the length of llama.cpp's list of shares.
	maxGPUs = 16
	// expertNames matches the routed experts' matrices.
	expertNames = `\.ffn_[a-z_]+exps\.`
)

// Model is for one goroutine at a time.
type Model struct {
	Options
	weights    handle
	vocabulary int
	threads    *threads
	hooks      *hooks
	place      *placing
	cache
}

// Open loads a GGUF file, or the first shard of one, after a Try.
func Open(path string, o Options) (*Model, error) {
	if err := Try(path, o); err != nil {
		return nil, err
	}
	return open(path, o, true)
}

// placing holds what a llama_model_params points to, for as long as its model lives.
type placing struct {
	devices   []handle
	shares    [maxGPUs]float32
	overrides [2]override
}

// load reads a file, with the devices that the options ask for.
func (place *placing) load(path string, o Options, adjust func(*structure)) (weights handle, err error) {
	if len(o.GPUs) > maxGPUs {
		return 0, fmt.Errorf("llama.cpp takes at most %d GPUs: name fewer with --device-map", maxGPUs)
	}
	if o.Split == "tensor" && !lib.splitsTensors {
		return 0, fmt.Errorf("%s has no --split-mode tensor: name a later one with --llama-lib", lib.name)
	}
	place.devices, err = handlesOf(o.GPUs...)
	if err != nil {
		return 0, err
	}
	p := lib.modelParameters()
	p.setPointer("devices", unsafe.Pointer(&place.devices[0]))
	p.setNumber("n_gpu_layers", o.GPUBlocks)
	if o.Split != "" {
		p.setNumber("split_mode", slices.Index(SplitModes, o.Split))
	}
	if copy(place.shares[:], o.Shares) > 0 {
		p.setPointer("tensor_split", unsafe.Pointer(&place.shares))
	}
	if o.ExpertsOnCPU {
		place.overrides[0] = override{cString(expertNames), lib.HostBuffers()}
		p.setPointer("tensor_buft_overrides", unsafe.Pointer(&place.overrides))
	}
	adjust(p)
	weights = lib.LoadModel(path, p.parameters)
	if weights == 0 {
		return 0, failure("cannot load it")
	}
	return weights, nil
}

// open with repack lays the weights out for speed.
func open(path string, o Options, repack bool) (*Model, error) {
	place := &placing{}
	weights, err := place.load(path, o, func(p *structure) { p.setFlag("use_extra_bufts", repack) })
	if err != nil {
		return nil, err
	}
	if lib.HasEncoder(weights) && lib.HasDecoder(weights) || lib.IsDiffusion(weights) {
		lib.FreeModel(weights)
		return nil, errors.New("zq does not drive encoder-decoder and diffusion models: use llama.cpp's own programs")
	}
	return &Model{
		Options: o, weights: weights, vocabulary: int(lib.Tokens(lib.Vocabulary(weights))),
		threads: startThreads(o.Threads), hooks: newHooks(), place: place,
	}, nil
}

// Rewinds is false if a state sums up all tokens, so that going back means starting again.
func (m *Model) Rewinds() bool { return !lib.IsRecurrent(m.weights) && !lib.IsHybrid(m.weights) }

// Close may be called again.
func (m *Model) Close() {
	if m.weights == 0 {
		return
	}
	m.drop()
	m.threads.stop()
	m.hooks.close()
	lib.FreeModel(m.weights)
	m.weights = 0
}
