package serve

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/quant/onload"
	"github.com/zenlm/zq/internal/server/api"
	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/job"
)

// Options says what to serve, and how. A zero value means the default that its comment names.
type Options struct {
	// The Adapters are merged into the first of Models.
	job.Settings
	// Models are GGUF files, checkpoint folders or hub ids. The first is loaded at the start,
	// under the name Alias if that is given, and the others when they are asked for.
	Models []string
	Alias  string
	// Variants are fine-tunes of the first, by name. They share its memory and its batch.
	Variants map[string]job.Adapter
	// Folder has more models. Those that are put there later are served too.
	Folder string
	// Memory is the most bytes that the loaded models and their KV pools may take (no limit).
	Memory int64

	// Address is HOST:PORT (127.0.0.1:3690). Port 0 takes any.
	Address string
	// APIKey, if not "", must come with every request but those for /, /health and /ready.
	APIKey string
	// Certificate and Key are the PEM files for TLS.
	Certificate, Key string
	// Origins may call from a browser, and Hosts are names that a server on loopback also answers to. "*" is any.
	Origins, Hosts []string
	// BodyBytes limits a request (32 MiB), and InFlightBytes the bodies of all those under way (96 MiB). In a cgroup
	// with a limit on memory, InFlightBytes is a fortieth of that, and BodyBytes at most three quarters of it.
	BodyBytes, InFlightBytes int64
	// Timeout limits a request's time (none), and Drain the wait for those under way at the end (30 s).
	Timeout, Drain time.Duration
	// IgnoreFields names fields of requests to pass over. "*" is any that is unknown.
	IgnoreFields []string
	// Sampling applies where a request has no setting of its own.
	Sampling Sampling

	// Context limits one request's tokens (the model's own, or what KVBytes holds).
	Context int
	// KVType is as in package eval. KVBytes is the size of each model's pool (up to 4 GiB).
	KVType  string
	KVBytes int64
	// DiskFolder, if not "", keeps up to DiskBytes (4 GiB) of keys and values between runs.
	DiskFolder string
	DiskBytes  int64
	// Reuse is "tokens" (also ""), under which a cached answer equals a cold one, or "bytes".
	Reuse string
	// Concurrent sequences share a step (32), with BatchTokens of prompts (256). Queue more may wait (256).
	Concurrent, BatchTokens, Queue int
	// Draft is a small model that guesses DraftTokens (4) at a time for the first, or "mtp" for its MTP head. Lookup
	// guesses from earlier text. Neither changes an answer.
	Draft       string
	Lookup      bool
	DraftTokens int

	// Quantization, if not "", is the named mix that a model in floats is rounded to when it is loaded.
	Quantization string
	// Calibrate quantizes with package quantize's default method in place of rtn, and Rotate is as there.
	Calibrate, Rotate bool
	// ChatTemplate is a Jinja file, and RopeScaling "none", "linear:FACTOR" or "yarn:FACTOR". Both replace the models'
	// own.
	ChatTemplate, RopeScaling string
	// Steering is for the first model.
	Steering job.Steering

	// Ollama adds that program's routes, and OllamaManage lets clients pull and delete models.
	Ollama, OllamaManage bool
	// MCPConfig is a JSON file of MCP servers, whose tools the model may use for up to MCPRounds (8) in a request.
	MCPConfig string
	MCPRounds int
	// MCPServer offers the models as MCP tools at /mcp.
	MCPServer bool

	// Log gets a line for each request, without any of its text. It may be nil.
	Log *slog.Logger
	// Ready, if not nil, is called with the server's URL once the first model is loaded.
	Ready func(url string)
}

// Sampling has nil for the model's own setting, or else the protocol's default.
type Sampling struct {
	Temperature, TopP, MinP, TypicalP                *float64
	RepeatPenalty, PresencePenalty, FrequencyPenalty *float64
	TopK, RepeatLastN                                *int
	Seed                                             *int64
}

func (s Sampling) forHost() (decode.Sampling, error) {
	own := decode.Sampling{
		Temperature: s.Temperature, TopP: s.TopP, MinP: s.MinP, TypicalP: s.TypicalP, TopK: s.TopK, Seed: s.Seed,
		RepeatPenalty: s.RepeatPenalty, RepeatLastN: s.RepeatLastN,
		Presence: s.PresencePenalty, Frequency: s.FrequencyPenalty,
	}
	if wrong, ok := errors.AsType[*sample.SettingError](own.Check()); ok {
		return own, usageerr.Errorf("%s", wrong.ForFlag())
	}
	return own, nil
}

// bodies returns the bounds on requests, for a limit on memory that is 0 if there is none. A request takes up to ten
// times its body, and requests may have a quarter of the memory.
func (o *Options) bodies(memory int64) *api.Bodies {
	inFlight := cmp.Or(o.InFlightBytes, memory/40, 96<<20)
	if o.BodyBytes == 0 {
		return &api.Bodies{Limit: min(32<<20, api.LimitWithin(inFlight)), InFlight: inFlight}
	}
	return &api.Bodies{Limit: o.BodyBytes, InFlight: max(inFlight, api.InFlightFor(o.BodyBytes))}
}

// settle checks the options, and fills in those of the host.
func (o *Options) settle() (h host.Options, err error) {
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	h = host.Options{
		Settings: o.Settings, Models: o.Models, Alias: o.Alias, Folder: o.Folder, Memory: o.Memory, Context: o.Context,
		CacheBytes: o.KVBytes, DiskFolder: o.DiskFolder, DiskBytes: cmp.Or(o.DiskBytes, 4096<<20),
		Concurrent: cmp.Or(o.Concurrent, 32), BatchTokens: cmp.Or(o.BatchTokens, 256), Queue: cmp.Or(o.Queue, 256),
		Draft: o.Draft, Steering: o.Steering, Log: o.Log,
		Quantization: onload.Recipe{Mix: o.Quantization, Calibrate: o.Calibrate, Rotate: o.Rotate},
	}
	for _, name := range slices.Sorted(maps.Keys(o.Variants)) {
		h.Variants = append(h.Variants, host.Variant{Name: name, Adapter: o.Variants[name]})
	}
	if o.Draft != "" || o.Lookup {
		h.DraftTokens = min(cmp.Or(o.DraftTokens, 4), 64)
	}
	h.Progress = logProgress(o.Log, o.Progress)
	if err := o.parse(&h); err != nil {
		return h, err
	}
	if err := o.contradiction(); err != nil || o.ChatTemplate == "" {
		return h, err
	}
	h.Template, err = readTemplate(o.ChatTemplate)
	if err != nil {
		return h, fmt.Errorf("--chat-template: %w: give a file of Jinja", err)
	}
	return h, nil
}

// parse fills in the host's options that can be wrong by themselves.
func (o *Options) parse(h *host.Options) (err error) {
	h.CacheType, err = engine.ParseCacheType(o.KVType)
	if err != nil {
		return err
	}
	h.Rope, err = host.ParseRope(o.RopeScaling)
	if err != nil {
		return err
	}
	h.Sampling, err = o.Sampling.forHost()
	if err != nil {
		return err
	}
	reuse, err := usageerr.Choice("--kv-reuse", o.Reuse, "tokens", "bytes")
	h.ReuseBytes = reuse == "bytes"
	return cmp.Or(err, h.Quantization.Check())
}

func readTemplate(path string) (string, error) {
	template, err := pyjson.ReadText(path, 1<<20)
	if err == nil && strings.TrimSpace(template) == "" {
		return "", fmt.Errorf("%s is empty", path)
	}
	return template, err
}

func (o *Options) contradiction() error {
	forFirst := o.Alias != "" || o.Draft != "" || o.Steering.Path != "" || o.Adapters != nil || len(o.Variants) > 0
	switch {
	case len(o.Models) == 0 && o.Folder == "" && !o.OllamaManage:
		return usageerr.Errorf("there is no model: give a GGUF file, a checkpoint folder, a hub id or --models-dir")
	case len(o.Models) == 0 && forFirst:
		return usageerr.Errorf("--alias, --draft, --steer, --delta and --lora are for the first model named: name one")
	case (o.Certificate == "") != (o.Key == ""):
		return usageerr.Errorf("TLS needs both --tls-cert and --tls-key")
	case o.OllamaManage && !o.Ollama:
		return usageerr.Errorf("--ollama-manage needs --ollama-compat")
	case o.Draft != "" && o.Lookup:
		return usageerr.Errorf("--draft and --lookup are two ways to guess: give one")
	case min(o.Memory, o.BodyBytes, o.InFlightBytes, o.KVBytes, o.DiskBytes, int64(o.Timeout), int64(o.Drain)) < 0,
		min(o.Context, o.Concurrent, o.BatchTokens, o.Queue, o.DraftTokens, o.MCPRounds) < 0:
		return usageerr.Errorf("no size, count or time of serve can be negative")
	case o.InFlightBytes > 0 && o.BodyBytes > api.LimitWithin(o.InFlightBytes):
		return usageerr.Errorf("--body-limit may be at most three quarters of --bodies-in-flight: raise that")
	}
	return nil
}

// logProgress sends messages to the log, and steps on, one at a time.
func logProgress(log *slog.Logger, steps job.Progress) job.Progress {
	var mutex sync.Mutex
	return func(e job.Event) {
		mutex.Lock()
		defer mutex.Unlock()
		switch {
		case e.Warning:
			log.Warn(e.Message)
		case e.Message != "":
			log.Info(e.Message)
		case steps != nil:
			steps(e)
		}
	}
}
