// Package job holds what every zq job takes besides its own options: threads,
// access to the model hub, and a place to report progress.
package job

import (
	"fmt"
	"time"
)

// Settings is common to all jobs. The zero value uses every processor and the
// public hub, and reports nothing.
type Settings struct {
	// Threads is the number of worker threads; 0 means GOMAXPROCS.
	Threads int
	// Device is where a model runs: "cpu" (or ""), "cuda", "metal", "vulkan" or "rocm", a GPU with its
	// number such as "cuda:1", or "auto" for a GPU if one works.
	Device string
	// GPULayers, if not nil, is how many of the last blocks run on a GPU. CPUOffload leaves on
	// the CPU those that a GPU has no room for, as "auto" always does.
	GPULayers  *int
	CPUOffload bool
	// DeviceMap splits the blocks over several GPUs: "auto", their numbers, or "GPU:BLOCKS" for each.
	DeviceMap []string
	// SplitMode is how several GPUs share a model: by "layer" (or ""), "row" or "tensor", or "none" for one GPU.
	// The first three take all GPUs unless DeviceMap names some. CPUMoE keeps the routed experts on the CPU.
	// That, rows and tensors take llama.cpp.
	SplitMode string
	CPUMoE    bool
	// Engine is "zq", "llama", or "auto" (or "") for zq's own wherever that can run the model on the device.
	Engine string
	// LlamaLibrary is a libllama or its folder, or "" to look for one. A process can load only one.
	LlamaLibrary string
	// Repack says which of a running model's weights leave the mapped file for the kernels' layout, where
	// memory allows: "auto" (or "") all, "lean" only those that do not grow by it, or "never".
	Repack string
	// Hub says where hub ids are downloaded from and kept.
	Hub Hub
	// TokenizerPre names llama.cpp's split rule (tokenizer.ggml.pre) for a
	// checkpoint whose own rule is not recognised.
	TokenizerPre string
	// Adapters are merged into the job's model, in order.
	Adapters []Adapter
	// NoMTP leaves out a model's head for multi-token prediction, which only guesses tokens.
	NoMTP bool
	// OnlyMTP takes only that head, of a model such as DeepSeek V4 whose head is a file of its own.
	OnlyMTP bool
	// MMProj is the model's vision tower: an mmproj file, or a checkpoint that has one. With "" a checkpoint has its
	// own, and a GGUF the mmproj file of the same model that lies beside it. NoMMProj leaves the tower out.
	MMProj   string
	NoMMProj bool
	// OnlyMMProj takes only the tower.
	OnlyMMProj bool
	// ImageMaxTokens, if not 0, is the most tokens that an image becomes, in place of the model's own limit.
	ImageMaxTokens int
	// Subfolder, if not "", is where the model lies within a folder or a hub repository, as a pipeline's parts do.
	Subfolder string
	// ModelsDir, if not "", is a folder in which a model's name is looked for before the hub.
	ModelsDir string
	// AllowDamaged lets a job keep a quantized file that its check finds badly damaged.
	AllowDamaged bool
	// Progress receives the job's events, one call at a time. It may be nil.
	Progress Progress
}

// Adapter is a LoRA adapter or a delta to merge.
type Adapter struct {
	// Path is a folder from PEFT or MLX, a hub id, or an adapter GGUF.
	Path string
	// Scale multiplies the change that it makes; 1 is as it was trained.
	Scale float64
	// Delta says that Path is a file from package delta, which takes no Scale.
	Delta bool
}

// Keys are changes to the metadata of a file that a job writes. They are made in the order of the fields.
type Keys struct {
	// File is a JSON object of keys and values, as llama.cpp's converter takes it. A null removes a key.
	File string
	// Overrides are llama.cpp's KEY=TYPE:VALUE, with a TYPE of int, float, bool or str.
	Overrides []string
	// Set has KEY=VALUE, which keeps the key's type, or KEY:TYPE=VALUE. A new key is a string unless it says otherwise.
	Set []string
}

// Steering names the steering vectors to apply to a model.
type Steering struct {
	// Path is a control vector GGUF, whose vectors are added, or ds4's raw file, whose directions are
	// projected out. "" means no steering.
	Path  string
	Scale float64
	// Attention applies a raw file to the attention's output, and not to the feed-forward network's.
	Attention bool
}

// Hub configures access to a Hugging Face hub.
type Hub struct {
	// Endpoint is the hub's address; "" means https://huggingface.co.
	Endpoint string
	// CacheDir holds the models--OWNER--NAME folders; "" means
	// .cache/huggingface/hub in the user's home.
	CacheDir string
	// Token is sent to Endpoint's host and to no other.
	Token string
	// Offline forbids all requests, so that only cached models open.
	Offline bool
	// LoginFile, if not "", is the token file of a browser login that "hf auth login" saved. Its token
	// takes the place of Token, and is renewed and saved again when it is about to expire.
	LoginFile string
	// Anonymous sends no token, whatever Token and LoginFile say.
	Anonymous bool
	// NoSymlinks puts files into snapshots, and not links to them.
	NoSymlinks bool
	// NoSharedBlobs downloads a file even if huggingface_hub has it for another repository.
	NoSharedBlobs bool
	// StallTimeout is the silence after which a request is made again; 0 means 30 s.
	StallTimeout time.Duration
	// CheckTimeout is how long the hub may take to name the newest commit of a model that is cached,
	// before that copy is used; 0 means 10 s.
	CheckTimeout time.Duration
}

// Event is either a message or a step of a stage.
type Event struct {
	// Message, when not empty, is a sentence for the user; Warning marks it as one
	// that may need action.
	Message string
	Warning bool
	// Stage names the work under way, of which Done out of Total is finished.
	// Unit is "bytes" or "steps".
	Stage       string
	Done, Total int64
	Unit        string
	// In a job with an Estimate, the stage is the Step-th of its Steps, and Share of the whole job's work is
	// done. Of is as in that step. Otherwise all are zero.
	Step, Steps int
	Share       float64
	Of          string
}

// Progress receives events. Its methods do nothing on a nil value.
type Progress func(Event)

// Notef reports a message.
func (p Progress) Notef(format string, args ...any) {
	p.send(Event{Message: fmt.Sprintf(format, args...)})
}

// Warnf reports a warning.
func (p Progress) Warnf(format string, args ...any) {
	p.send(Event{Message: fmt.Sprintf(format, args...), Warning: true})
}

// Steps reports that a stage has finished done of its total steps.
func (p Progress) Steps(stage string, done, total int64) {
	p.send(Event{Stage: stage, Done: done, Total: total, Unit: "steps"})
}

// Bytes reports that a stage has handled done of its total bytes.
func (p Progress) Bytes(stage string, done, total int64) {
	p.send(Event{Stage: stage, Done: done, Total: total, Unit: "bytes"})
}

func (p Progress) send(e Event) {
	if p != nil {
		p(e)
	}
}
