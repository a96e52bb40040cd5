package main

import (
	"cmp"
	"io"
	"log/slog"
	"net"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/serve"
)

// hostFlags are for the commands that keep models loaded for clients.
//
//nolint:lll // a struct tag cannot be wrapped
type hostFlags struct {
	Arguments []string  `arg:"" optional:"" name:"model" help:"GGUF files, checkpoint folders or hub ids. The first is loaded at once."`
	Model     []string  `short:"m" sep:"none" placeholder:"MODEL" help:"A model, in place of an argument."`
	Alias     string    `placeholder:"NAME" help:"The first model's name."`
	ModelsDir string    `placeholder:"DIR" help:"Also serve the GGUF files and checkpoints in this folder."`
	Memory    byteCount `placeholder:"BYTES" help:"Unload idle models to stay within this (default: no limit)."`
	ISQ       string    `name:"isq" placeholder:"TYPE" help:"Quantize a model in floats as it loads, and keep the result."`
	Calibrate bool      `help:"Let --isq use quantize's default method, which takes far longer, once, and loses far less."`
	Rotate    bool      `help:"Let --isq rotate the matrices, which loses less."`
	NoEval    bool      `help:"Skip the check of --isq for a badly damaged result."`
	damageFlag
	Ctx int `short:"c" placeholder:"N" help:"Most tokens in one request (default: the model's, or what --kv-memory holds)."`
	attentionFlags
	KVMemory      byteCount `name:"kv-memory" placeholder:"BYTES" help:"Each model's pool of keys and values (default: up to 4GiB)."`
	KVDiskDir     string    `name:"kv-disk-dir" placeholder:"DIR" help:"Keep keys and values here between runs."`
	KVDiskSpaceMB int       `name:"kv-disk-space-mb" default:"4096" help:"The most MiB to keep there."`
	KVReuse       string    `name:"kv-reuse" default:"tokens" help:"tokens, so that cached equals cold, or bytes, which reuses tokens as they were sampled."`
	MaxConcurrent int       `default:"32" help:"Sequences that run together. Also -np."`
	Queue         int       `default:"256" help:"Sequences that may wait. More get 429."`
	BatchSize     int       `default:"256" help:"Tokens of prompts in one step."`
	Draft         string    `placeholder:"MODEL" help:"A small model that guesses tokens for the first, or mtp for its own MTP head."`
	Lookup        bool      `help:"Guess tokens from earlier text."`
	DraftTokens   int       `default:"4" help:"Tokens guessed at a time."`
	ChatTemplate  string    `placeholder:"FILE" help:"A Jinja file in place of the models' own template."`
	RopeScaling   string    `placeholder:"KIND:FACTOR" help:"none, linear:FACTOR or yarn:FACTOR, in place of the models' own."`
	steerFlags
	defaultSamplingFlags
}

// defaultSamplingFlags apply where a request has no setting of its own. They are a serve.Sampling.
//
//nolint:lll // a struct tag cannot be wrapped
type defaultSamplingFlags struct {
	Temperature      *float64 `placeholder:"X" help:"For requests without one (default: the model's, or else the protocol's, as for the next eight)."`
	TopP             *float64 `placeholder:"X" help:"Keep the likeliest tokens that hold this share of the probability."`
	MinP             *float64 `placeholder:"X" help:"Keep tokens at least this fraction as likely as the likeliest."`
	TypicalP         *float64 `placeholder:"X" help:"Keep the most typical tokens that hold this share."`
	RepeatPenalty    *float64 `placeholder:"X" help:"Above 1, recent tokens become less likely."`
	PresencePenalty  *float64 `placeholder:"X" help:"Taken off the logit of each token that the answer has."`
	FrequencyPenalty *float64 `placeholder:"X" help:"Taken off for each time that it has it."`
	TopK             *int     `placeholder:"N" help:"Keep this many of the likeliest tokens; 0 keeps all."`
	RepeatLastN      *int     `placeholder:"N" help:"How far back --repeat-penalty looks; -1 is the whole context."`
	Seed             *int64   `placeholder:"N" help:"For requests without one (default: random)."`
}

func (f *hostFlags) options(in *invocation) (serve.Options, error) {
	level := slog.LevelInfo
	if in.display.quiet {
		level = slog.LevelWarn
	}
	steering, err := f.steering()
	if err != nil {
		return serve.Options{}, err
	}
	o := serve.Options{
		Settings: in.settings, Models: append(f.Arguments, f.Model...), Alias: f.Alias,
		Folder: hub.ExpandHome(f.ModelsDir), Memory: int64(f.Memory),
		Quantization: f.ISQ, Calibrate: f.Calibrate, Rotate: f.Rotate,
		Context: f.Ctx, KVType: f.KVType, KVBytes: int64(f.KVMemory), Reuse: f.KVReuse,
		DiskFolder: hub.ExpandHome(f.KVDiskDir), DiskBytes: int64(f.KVDiskSpaceMB) << 20,
		Concurrent: f.MaxConcurrent, Queue: f.Queue, BatchTokens: f.BatchSize,
		Draft: f.Draft, Lookup: f.Lookup, DraftTokens: f.DraftTokens,
		ChatTemplate: f.ChatTemplate, RopeScaling: f.RopeScaling, Steering: steering,
		Sampling: serve.Sampling(f.defaultSamplingFlags),
		Log:      slog.New(slog.NewJSONHandler(in.stderr, &slog.HandlerOptions{Level: level})),
	}
	o.AllowDamaged = f.AllowDamaged || f.NoEval
	if !in.display.draws { // Every line of the log is JSON.
		o.Progress = nil
	}
	if min(f.KVDiskSpaceMB, f.MaxConcurrent, f.Queue, f.BatchSize, f.DraftTokens) < 1 || f.KVDiskSpaceMB > 1<<30 {
		return o, usageerr.Errorf(
			"--kv-disk-space-mb, --max-concurrent, --queue, --batch-size and --draft-tokens must be at least 1")
	}
	o.Adapters, o.Variants, err = takeNamed(o.Adapters)
	return o, err
}

// takeNamed separates the adapters that are given as NAME=PATH from those to merge.
func takeNamed(adapters []job.Adapter) (merged []job.Adapter, named map[string]job.Adapter, err error) {
	named = map[string]job.Adapter{}
	for _, adapter := range adapters {
		name, path, found := strings.Cut(adapter.Path, "=")
		if _, missing := os.Stat(adapter.Path); !found || missing == nil {
			merged = append(merged, adapter)
			continue
		}
		if _, taken := named[name]; taken {
			return nil, nil, usageerr.Errorf("two fine-tunes are named %s: give each its own name", name)
		}
		adapter.Path = hub.ExpandHome(path)
		named[name] = adapter
	}
	return merged, named, nil
}

//nolint:lll // a struct tag cannot be wrapped
type serveCommand struct {
	hostFlags
	Host           string        `default:"127.0.0.1" help:"Address to listen on."`
	Port           *int          `placeholder:"N" help:"Port (default: 3690, or 11434 with --ollama-compat); 0 takes any."`
	APIKey         string        `name:"api-key" placeholder:"KEY" help:"Refuse requests without this. Prefer ZQ_API_KEY, which other users cannot see."`
	TLSCert        string        `name:"tls-cert" placeholder:"FILE" help:"PEM certificate."`
	TLSKey         string        `name:"tls-key" placeholder:"FILE" help:"Its key."`
	AllowOrigin    []string      `placeholder:"ORIGIN" help:"Let pages from this origin call, or with * from any."`
	AllowHost      []string      `placeholder:"NAME" help:"On loopback, also answer to this Host name."`
	BodyLimit      byteCount     `default:"32MiB" help:"The largest request. At the default, it is less if --bodies-in-flight is small."`
	BodiesInFlight byteCount     `placeholder:"BYTES" help:"The bodies of all requests under way. More get 429 (default: 96MiB, or 1/40 of a container)."`
	IgnoreField    []string      `placeholder:"NAME" help:"Pass over this field of requests, or with * any that is unknown."`
	Timeout        time.Duration `placeholder:"TIME" help:"The longest that a request may take (default: no limit)."`
	DrainTimeout   time.Duration `default:"30s" help:"How long requests may go on after SIGTERM."`
	OllamaCompat   bool          `help:"Add Ollama's routes."`
	OllamaManage   bool          `help:"Let Ollama's clients pull models, and delete those."`
	EnableMCP      bool          `name:"enable-mcp" help:"Offer the model the tools of the servers in --mcp-config."`
	MCPConfig      string        `name:"mcp-config" placeholder:"FILE" help:"JSON with \"mcpServers\"."`
	MCPRounds      int           `name:"mcp-rounds" default:"8" help:"Most rounds of those tools in one request."`
	MCPServer      bool          `name:"mcp-server" help:"Offer the models as MCP tools at /mcp."`
}

type listening struct {
	URL string `json:"url"`
}

func (c *serveCommand) Run(in *invocation) error {
	o, err := c.options(in)
	port := 3690
	if c.OllamaCompat {
		port = 11434
	}
	port = *cmp.Or(c.Port, &port)
	switch {
	case err != nil:
		return err
	case port < 0 || port > 65535:
		return usageerr.Errorf("--port is %d, but must be from 0 to 65535", port)
	case c.EnableMCP != (c.MCPConfig != ""):
		return usageerr.Errorf("--enable-mcp and --mcp-config go together: give both or neither")
	}
	o.Address = net.JoinHostPort(strings.Trim(c.Host, "[]"), strconv.Itoa(port))
	o.APIKey, o.Certificate, o.Key = c.APIKey, c.TLSCert, c.TLSKey
	o.Origins, o.Hosts, o.IgnoreFields = commaList(c.AllowOrigin), commaList(c.AllowHost), commaList(c.IgnoreField)
	o.InFlightBytes = int64(c.BodiesInFlight)
	if c.BodyLimit != 32<<20 { // Otherwise the server fits its own default to the container.
		o.BodyBytes = int64(c.BodyLimit)
	}
	o.Timeout, o.Drain = c.Timeout, cmp.Or(c.DrainTimeout, time.Nanosecond)
	o.Ollama, o.OllamaManage = c.OllamaCompat, c.OllamaManage
	o.MCPConfig, o.MCPRounds, o.MCPServer = c.MCPConfig, c.MCPRounds, c.MCPServer
	o.Ready = func(url string) {
		line, _ := report.JSON(listening{url}) // it is only text
		if !in.json {
			line = "serving at " + url + "\n"
		}
		_, _ = io.WriteString(in.stdout, line) // a server need not have anywhere to print
	}
	collectWithin(host.MemoryLimit())
	_, err = serve.Run(in.ctx, o)
	return err
}

// collectWithin has the garbage collector keep to a limit, where it would let the heap grow.
// The eighth that is left is for mapped pages.
func collectWithin(limit int64) {
	if limit > 0 && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(limit - limit/8)
	}
}

type mcpCommand struct{ hostFlags }

func (c *mcpCommand) Run(in *invocation) error {
	o, err := c.options(in)
	if err != nil {
		return err
	}
	return serve.RunMCP(in.ctx, o, in.stdin, in.stdout)
}
