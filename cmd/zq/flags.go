package main

import (
	"cmp"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
)

const maxThreads = 1024

//nolint:lll // a struct tag cannot be wrapped
type globalFlags struct {
	Threads        threadCounts `short:"t" placeholder:"N" help:"Worker threads (default: the processors that this process may use). bench takes a comma list."`
	Device         string       `default:"auto" help:"Where to compute: auto, cpu, cuda, metal, vulkan or rocm, or a GPU with its number, such as cuda:1."`
	Engine         string       `default:"auto" help:"auto, zq, or llama for llama.cpp."`
	LlamaLib       string       `placeholder:"PATH" help:"llama.cpp's libllama, or its folder (default: the first that is installed)."`
	Backend        string       `placeholder:"NAME" help:"Another spelling of --device, in which mlx means metal."`
	GPULayers      *int         `name:"gpu-layers" placeholder:"N" help:"Run only the last N blocks on a GPU. Also -ngl."`
	CPUOffload     bool         `name:"cpu-offload" help:"Leave on the CPU the blocks that a GPU has no room for, as --device auto does."`
	DeviceMap      []string     `placeholder:"CARD[:BLOCKS]" help:"Split the blocks over several GPUs: auto, 0,1 or 0:20,1:12."`
	SplitMode      string       `placeholder:"MODE" help:"How several GPUs share a model: layer, row or tensor, or none for one GPU. Also -sm."`
	CPUMoE         bool         `name:"cpu-moe" help:"Keep the routed experts on the CPU, and all else on a GPU."`
	Kernels        string       `default:"auto" help:"CPU kernel level: auto, go, avx2, avx512 or neon."`
	Repack         string       `default:"auto" help:"Which weights leave the mapped file for a faster layout, where memory allows: auto, lean (not those that grow, as the IQ types do) or never."`
	TokenizerPre   string       `placeholder:"NAME" help:"llama.cpp's name for a checkpoint's split rule, if zq does not recognise it."`
	NoMTP          bool         `name:"no-mtp" help:"Leave out the model's head for multi-token prediction."`
	OnlyMTP        bool         `name:"only-mtp" help:"Take only that head, where it is a file of its own."`
	MMProj         string       `name:"mmproj" placeholder:"FILE" help:"The model's vision tower (default: a checkpoint's own, or the model's mmproj file beside a GGUF)."`
	NoMMProj       bool         `name:"no-mmproj" help:"Leave out the vision tower."`
	OnlyMMProj     bool         `name:"only-mmproj" help:"Take only the vision tower."`
	ImageMaxTokens int          `placeholder:"N" help:"Most tokens that an image becomes (default: the model's own limit)."`
	Subfolder      string       `placeholder:"NAME" help:"Take the checkpoint in this folder of the repository, such as a video model's transformer."`
	Lora           []string     `sep:"none" placeholder:"DIR[:SCALE]" help:"Merge a LoRA adapter into the model: from PEFT or MLX, or a GGUF. May be repeated."`
	Deltas         []string     `name:"delta" sep:"none" placeholder:"FILE" help:"Lay a delta over the model. serve takes NAME=FILE, and NAME=DIR for --lora, to offer many."`
	ModelsPath     string       `placeholder:"DIR" help:"Folder in which to look for models by name, and to keep downloads."`
	CacheDir       string       `placeholder:"DIR" help:"Folder for downloads, if there is no --models-path (default: Hugging Face's cache)."`
	Config         string       `placeholder:"FILE" help:"TOML file of flag values."`
	JSON           bool         `help:"Print the result as JSON."`
	Quiet          bool         `short:"q" help:"Print no progress and no notes, only warnings."`
}

// apply selects the kernels, and returns the settings that jobs take.
func (g globalFlags) apply(getenv func(string) string) (job.Settings, error) {
	threads := 0
	for _, threads = range g.Threads.list {
		if threads < 0 || threads > maxThreads {
			return job.Settings{}, usageerr.Errorf(
				"--threads is %d, but must be from 1 to %d, or 0 for all processors", threads, maxThreads)
		}
	}
	if !strings.EqualFold(g.Kernels, "auto") {
		level, err := simd.ParseLevel(g.Kernels)
		if err != nil {
			return job.Settings{}, usageerr.Errorf("--kernels: %w", err)
		}
		simd.Use(level)
	}
	adapters, err := parseAdapters("--lora", g.Lora)
	for i, path := range g.Deltas {
		adapters = slices.Insert(adapters, i, job.Adapter{Path: path, Delta: true})
	}
	s := job.Settings{
		Threads: threads, TokenizerPre: g.TokenizerPre, NoMTP: g.NoMTP, Hub: hub.FromEnvironment(getenv),
		MMProj: g.MMProj, NoMMProj: g.NoMMProj, OnlyMMProj: g.OnlyMMProj, ImageMaxTokens: g.ImageMaxTokens,
		Subfolder: g.Subfolder, OnlyMTP: g.OnlyMTP, Adapters: adapters, ModelsDir: hub.ExpandHome(g.ModelsPath),
	}
	s.Hub.CacheDir = cmp.Or(s.ModelsDir, hub.ExpandHome(g.CacheDir), s.Hub.CacheDir)
	s.Device, s.GPULayers, s.CPUOffload, s.DeviceMap = g.Device, g.GPULayers, g.CPUOffload, g.DeviceMap
	s.Engine, s.Repack, s.SplitMode, s.CPUMoE = g.Engine, g.Repack, g.SplitMode, g.CPUMoE
	s.LlamaLibrary = hub.ExpandHome(g.LlamaLib)
	if g.Backend != "" {
		s.Device = strings.Replace(strings.ToLower(g.Backend), "mlx", "metal", 1)
		// One may be the more exact, as in --backend cuda --device cuda:1.
		kind, _, _ := strings.Cut(strings.ToLower(g.Device), ":")
		switch {
		case s.Device == kind || s.Device == "auto":
			s.Device = g.Device
		case kind != "auto" && !strings.EqualFold(s.Device, g.Device):
			return s, usageerr.Errorf("--backend %s is another spelling of --device, which is %s: give one",
				g.Backend, g.Device)
		}
	}
	return s, cmp.Or(err, engine.CheckSettings(s))
}

// parseAdapters takes a number after the last colon for a scale, unless the whole is a path.
func parseAdapters(flag string, given []string) (adapters []job.Adapter, err error) {
	for _, text := range given {
		adapter := job.Adapter{Path: text, Scale: 1}
		colon := strings.LastIndex(text, ":")
		if _, missing := os.Stat(text); missing != nil && colon > 0 {
			scale, err := strconv.ParseFloat(text[colon+1:], 32)
			if err == nil && !math.IsNaN(scale) && !math.IsInf(scale, 0) {
				adapter = job.Adapter{Path: text[:colon], Scale: scale}
			} else if _, missing := os.Stat(text[:colon]); missing == nil {
				return nil, usageerr.Errorf("%s %s: the scale after the colon is not a finite number, such as 0.5",
					flag, text)
			}
		}
		adapters = append(adapters, adapter)
	}
	return adapters, nil
}

// damageFlag is for the commands that quantize.
type damageFlag struct {
	AllowDamaged bool `help:"Keep a quantized file that its check finds badly damaged."`
}

// attentionFlags are for the commands that run a model as a user would.
//
//nolint:lll // a struct tag cannot be wrapped
type attentionFlags struct {
	KVType string `name:"kv-type" default:"auto" help:"Type of the KV cache: auto (f16 for a quantized model, else f32), f32, f16 or q8_0."`
	flashFlag
}

type flashFlag struct {
	FlashAttn acceptedSwitch `help:"Accepted as in llama.cpp, and ignored: attention is always tiled."`
}

// modelFlags takes the model as an argument or as a flag.
type modelFlags struct {
	Argument string `arg:"" optional:"" name:"model" help:"GGUF file, checkpoint folder or hub id."`
	Flag     string `name:"model" short:"m" placeholder:"MODEL" help:"The model, in place of the argument."`
}

// Validate is called by kong.
func (m modelFlags) Validate() error {
	_, err := m.one()
	return err
}

func (m modelFlags) model() string { return cmp.Or(m.Argument, m.Flag) }

func (m modelFlags) one() (string, error) {
	switch {
	case m.model() == "":
		return "", usageerr.Errorf("there is no model: give a GGUF file, a checkpoint folder or a hub id")
	case m.Argument != "" && m.Flag != "" && m.Argument != m.Flag:
		return "", usageerr.Errorf("there are two models, %q and --model %q: give one", m.Argument, m.Flag)
	}
	return m.model(), nil
}
