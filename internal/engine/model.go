// Package engine runs a model. Advance takes the new tokens of some sessions through all blocks, to
// generate. Sweep takes many chunks through one block at a time, to calibrate and evaluate.
//
// Two engines stand behind a Model. zq's own follows the model's graph, and offers more for
// calibration: see Native. llama.cpp runs the models and the devices that it lacks.
package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/spill"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// batchTokens bounds the buffers of one pass through a block.
const batchTokens = 512

// MaxTokens limits the length of a sequence.
const MaxTokens = 1 << 24

// Model is a model ready to run. Only one goroutine at a time may use it or its sessions.
type Model struct {
	Source *source.Model
	Spec   *arch.Spec
	// Precision applies to the matrices loaded from now on.
	Precision weights.Precision
	// CacheType is one of matmul.CacheTypes, for the sessions and sweeps begun from now on.
	CacheType gguf.Type
	// Repack applies if it is set before the first session and the first logits.
	Repack weights.Repack
	// Steering applies to the blocks loaded from now on.
	Steering Steering
	// Vision makes the soft tokens of images. Unlike the rest, it may be used concurrently.
	Vision *vision.Encoder

	placement
	backend    backend
	runner     *cpu.Runner
	ownsSource bool
	residence  *weights.Residence // nil until zq's engine keeps a matrix
	available  func() int64       // nil, except in tests of scarce memory
	// These are set by Within.
	room  int64
	store *spill.Store
}

// backend is what both engines do. Model's methods of the same names say what each means.
type backend interface {
	// start prepares a new session, and may load the model's weights.
	start(ctx context.Context, s *Session) error
	// advance leaves it to its caller to add the tokens to the sessions.
	advance(ctx context.Context, steps []Step) ([]float32, error)
	stateWidth() int
	// logits is for the states of some steps. Without steps, all states are the model's own.
	logits(steps []Step, states, logits []float32) error
	sweep(ctx context.Context, chunks [][]int32, o SweepOptions) ([][]float32, error)
	// summarize returns what pool takes, for one text.
	summarize(ctx context.Context, s *Session, tokens []int32) ([]float32, error)
	// pool makes a text's embedding, of any length, or its ranking logit.
	pool(states []float32) ([]float32, error)

	paged() bool
	stateBytes() int
	state(s *Session) []byte
	// hostPageBytes is the share of a page that lies on no GPU.
	hostPageBytes() int
	// These follow the changes to a session that an engine with a cache of its own must know of.
	assumed(s *Session)
	seal(s *Session, depth int)
	cleared(s *Session)

	close()
}

// Open opens a GGUF file, a checkpoint folder or a hub id to run it.
func Open(ctx context.Context, ref string, settings job.Settings) (*Model, error) {
	src, err := source.Open(ctx, ref, source.Options{Settings: settings})
	if err != nil {
		return nil, err
	}
	m, err := New(ctx, src, settings)
	if err != nil {
		_ = src.Close() // it was only read
		return nil, fmt.Errorf("%s: %w", ref, err)
	}
	m.ownsSource = true
	return m, nil
}

// Check returns an error if zq's own engine cannot run src. It reads no weights.
func Check(src *source.Model) (*arch.Spec, error) {
	spec, err := arch.Read(src.Meta, src.Infos())
	if err != nil {
		return nil, err
	}
	for _, t := range src.Tensors {
		if err := quantblock.Supported(t.Type); err != nil && !arch.ListsExperts(t.Name) {
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
	}
	return spec, nil
}

// New prepares to run src, which must stay open. Matrices are read when first needed.
func New(ctx context.Context, src *source.Model, settings job.Settings) (*Model, error) {
	choice, err := Choose(src, settings)
	if err != nil {
		return nil, err
	}
	m := &Model{Source: src, Spec: choice.Spec, CacheType: gguf.F32}
	m.Repack, err = weights.ParseRepack(settings.Repack)
	if err != nil {
		return nil, err
	}
	if choice.Engine == Llama && m.Repack != weights.RepackAuto {
		return nil, usageerr.Errorf("--repack is for zq's own engine, and llama.cpp runs this model: leave it out")
	}
	// A float model is a reference, so nothing of it is rounded. A quantized one
	// keeps keys and values as llama.cpp does.
	if m.Quantized() {
		m.CacheType = gguf.F16
	}
	m.Vision = vision.NewEncoder(src, m.Spec.Width, !m.Quantized(), settings)
	m.runner = cpu.NewRunner(parallel.NewPool(settings.Threads))
	if choice.Engine == Llama {
		err = m.openLlama(ctx, choice, settings)
	} else {
		err = m.openNative(settings)
	}
	if err != nil {
		m.closeGPUs()
		m.Pool().Close()
		return nil, err
	}
	return m, nil
}

// Quantized reports whether any tensor is.
func (m *Model) Quantized() bool {
	return slices.ContainsFunc(m.Source.Tensors, func(t *source.Tensor) bool {
		rounded := !quantblock.IsFloat(t.Type) && t.Type != gguf.I32 // which is a table of experts
		return rounded || t.Parts != nil && !quantblock.IsFloat(t.Parts.Base.Type)
	})
}

// Pool returns the model's threads, for work between its passes.
func (m *Model) Pool() *parallel.Pool { return m.runner.Pool }

// Multiplier returns the model's products, for work between its passes.
func (m *Model) Multiplier() *matmul.Multiplier { return m.runner.Multiplier }

// SoftCap makes each logit x into limit × tanh(x / limit), on the model's threads. A limit of 0 changes nothing.
func (m *Model) SoftCap(logits []float32, limit float32) { m.runner.SoftCap(logits, limit) }

// Close stops the model's threads, and closes the source if Open opened it.
func (m *Model) Close() {
	m.Vision.Close()
	m.Pool().Close()
	m.closeGPUs()
	m.backend.close()
	m.store.Close()
	if m.ownsSource {
		_ = m.Source.Close() // it was only read
	}
}

// ParseCacheType reads a user's --kv-type. It returns nil for the model's own choice.
func ParseCacheType(name string) (*gguf.Type, error) {
	names := []string{"auto"}
	for _, t := range matmul.CacheTypes {
		names = append(names, strings.ToLower(t.String()))
	}
	name, err := usageerr.Choice("--kv-type", cmp.Or(name, "auto"), names...)
	if err != nil || name == "auto" {
		return nil, err
	}
	return &matmul.CacheTypes[slices.Index(names, name)-1], nil
}

// UseCache sets CacheType to what ParseCacheType returned.
func (m *Model) UseCache(t *gguf.Type) {
	if t != nil {
		m.CacheType = *t
	}
}

// DefaultChunk returns the length of a calibration or evaluation chunk. The texts that are
// embedded or ranked are short, and each gives only one result.
func DefaultChunk(spec *arch.Spec) int {
	if spec.Pooling != arch.NoPooling {
		return min(256, spec.Context)
	}
	return min(512, spec.Context)
}

// LongestChunk returns the length to which a default chunk may grow, to hold a conversation with images.
func LongestChunk(spec *arch.Spec) int { return min(8192, spec.Context) }

// ChunkLength resolves a user's --ctx, in which 0 means the default.
func (m *Model) ChunkLength(asked int, progress job.Progress) (int, error) {
	if asked == 0 {
		return DefaultChunk(m.Spec), nil
	}
	if err := m.checkLength(asked); err != nil {
		return 0, err
	}
	if asked > m.Spec.Context {
		progress.Warnf("a context of %d tokens is longer than the %d that %s was trained on",
			asked, m.Spec.Context, m.Source.Name)
	}
	return asked, nil
}

func (m *Model) checkLength(tokens int) error {
	limit := MaxTokens
	if positions := m.Source.Tensor(arch.Positions); positions != nil {
		limit = positions.Rows()
	}
	if tokens > limit {
		return fmt.Errorf("%s has room for %d positions, not %d: use a shorter context", m.Source.Name, limit, tokens)
	}
	return nil
}

// checkTokens is for tokens that come after some others.
func (m *Model) checkTokens(tokens []int32, before int) error {
	for _, token := range tokens {
		if softtoken.Is(token) && m.Native() == nil {
			return errImagesInLlama
		}
		if int(token) >= m.Spec.Vocabulary {
			return fmt.Errorf("token %d is outside the %d rows of %s: the tokenizer does not belong to these weights",
				token, m.Spec.Vocabulary, arch.Embedding)
		}
	}
	return m.checkLength(before + len(tokens))
}

// IsLong reports whether a sequence of some length is rotated otherwise than a short one.
func (m *Model) IsLong(tokens int) bool {
	return m.Spec.Rope.ShortContext > 0 && tokens > m.Spec.Rope.ShortContext
}

// HeadName returns the tensor that makes the logits, or "" for a model that embeds or ranks.
func (m *Model) HeadName() string {
	if m.Spec.Pooling != arch.NoPooling {
		return ""
	}
	if m.Source.Tensor(arch.Output) != nil {
		return arch.Output
	}
	return arch.Embedding
}

// StateWidth returns the size of one of the states that Advance returns.
func (m *Model) StateWidth() int { return m.backend.stateWidth() }

// Logits turns final states, [tokens][StateWidth], into logits, [tokens][Vocabulary].
func (m *Model) Logits(states, logits []float32) error { return m.backend.logits(nil, states, logits) }
