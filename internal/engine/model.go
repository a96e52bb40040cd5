// Package engine is the one forward pass: a transformer whose shape comes from a
// model.Spec and from which tensors exist. Advance runs all blocks over the new
// tokens of some sessions, to generate; Sweep runs one block at a time over many
// chunks, to calibrate and evaluate. For a model or a device that it lacks, llama.cpp
// stands behind the same methods. It imports source, model, mapped, llamacpp and the kernels.
package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/llamacpp"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// batchTokens bounds the buffers of one pass through a block.
const batchTokens = 512

// Brevity says which float matrices may multiply in 16 bits.
type Brevity int

// The degrees of brevity.
const (
	Exact     Brevity = iota // none
	AsStored                 // those stored in bfloat16, by matrix.PackBrief, so only inputs are rounded, as in llama.cpp
	Brains                   // the same ones, by matrix.PackRough
	AllFloats                // by matrix.PackRough, which is still exact enough to calibrate on
)

// Model is a model ready to run. Only one goroutine at a time may use it or its sessions.
type Model struct {
	Source *source.Model
	Spec   *model.Spec
	// Brief applies to the matrices loaded from now on.
	Brief Brevity
	// CacheType is one of matrix.CacheTypes, for the sessions and sweeps begun from now on.
	CacheType gguf.Type
	// Steering applies to the blocks loaded from now on, and has no gradient.
	Steering Steering

	placement
	guest      *guest // or nil
	ownsSource bool
	pool       *parallel.Pool
	multiplier *matrix.Multiplier
	attender   *matrix.Attender
	embedding  embedding
	rotaries   rotaries
	finalNorm  *norm
	ranker     *ranker                  // loaded when first needed
	head       *linear                  // loaded by the first Logits
	resident   []*layer                 // loaded by the first Session
	shared     map[share]*matrix.Matrix // nil without variants
	buffers    buffers
	batch      batch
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
func Check(src *source.Model) (*model.Spec, error) {
	spec, err := model.Read(src.Meta, src.Infos())
	if err != nil {
		return nil, err
	}
	for _, t := range src.Tensors {
		if err := block.Supported(t.Type); err != nil {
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
	// A float model is a reference, so nothing of it is rounded. A quantized one
	// keeps keys and values as llama.cpp does.
	if m.Quantized() {
		m.CacheType = gguf.F16
	}
	if choice.Engine == Llama {
		err = m.openGuest(ctx, choice, settings)
	} else {
		err = m.openOwn(settings)
	}
	if err != nil {
		m.closeCards()
		return nil, err
	}
	m.startThreads(settings.Threads)
	return m, nil
}

func (m *Model) openOwn(settings job.Settings) error {
	l := loader{model: m}
	if m.embedding, m.rotaries, m.finalNorm = l.embedding(), l.rotaries(), l.norm("output_norm"); l.err != nil {
		return l.err
	}
	if llamacpp.Built && !strings.EqualFold(settings.Engine, Own) {
		settings.Progress.Notef("computing with zq's own engine")
	}
	return m.place(settings)
}

func (m *Model) startThreads(threads int) {
	m.pool = parallel.NewPool(threads)
	m.multiplier, m.attender = matrix.NewMultiplier(m.pool), matrix.NewAttender(m.pool)
	m.buffers.remembering.writers = make([]matrix.CacheWriter, m.pool.Threads())
}

// Quantized reports whether any tensor is.
func (m *Model) Quantized() bool {
	return slices.ContainsFunc(m.Source.Tensors, func(t *source.Tensor) bool {
		return !block.IsFloat(t.Type) || t.Parts != nil && !block.IsFloat(t.Parts.Base.Type)
	})
}

// Pool returns the model's threads, for work between its passes.
func (m *Model) Pool() *parallel.Pool { return m.pool }

// Multiplier returns the model's products, for work between its passes.
func (m *Model) Multiplier() *matrix.Multiplier { return m.multiplier }

// Close stops the model's threads, and closes the source if Open opened it.
func (m *Model) Close() {
	m.pool.Close()
	if m.closeCards(); m.guest != nil {
		m.guest.Close()
		m.guest.closeFiles()
		m.guest.removeFile()
	}
	if m.ownsSource {
		_ = m.Source.Close() // it was only read
	}
}

// ParseCacheType reads a user's --kv-type. It returns nil for the model's own choice.
func ParseCacheType(name string) (*gguf.Type, error) {
	names := []string{"auto"}
	for _, t := range matrix.CacheTypes {
		names = append(names, strings.ToLower(t.String()))
	}
	name, err := usage.Choice("--kv-type", cmp.Or(name, "auto"), names...)
	if err != nil || name == "auto" {
		return nil, err
	}
	return &matrix.CacheTypes[slices.Index(names, name)-1], nil
}

// UseCache sets CacheType to what ParseCacheType returned.
func (m *Model) UseCache(t *gguf.Type) {
	if t != nil {
		m.CacheType = *t
	}
}

// DefaultChunk returns the length of a calibration or evaluation chunk. The texts that are
// embedded or ranked are short, and each gives only one result.
func DefaultChunk(spec *model.Spec) int {
	if spec.Pooling != model.NoPooling {
		return min(256, spec.Context)
	}
	return min(512, spec.Context)
}

// ChunkLength resolves a user's --ctx, in which 0 means the default.
func (m *Model) ChunkLength(asked int, progress job.Progress) (int, error) {
	if asked == 0 {
		return DefaultChunk(m.Spec), nil
	}
	if err := m.checkLength(asked); err != nil {
		return 0, err
	}
	if asked > m.Spec.Context {
		progress.Warnf("a context of %d tokens is longer than the %d that %s was trained on", asked, m.Spec.Context, m.Source.Name)
	}
	return asked, nil
}

// MaxTokens limits the length of a sequence.
const MaxTokens = 1 << 24

func (m *Model) checkLength(tokens int) error {
	limit := MaxTokens
	if m.embedding.positions != nil {
		limit = m.embedding.positions.Rows()
	}
	if tokens > limit {
		return fmt.Errorf("%s has room for %d positions, not %d: use a shorter context", m.Source.Name, limit, tokens)
	}
	return nil
}

// HeadName returns the tensor that makes the logits, or "" for a model that embeds or ranks.
func (m *Model) HeadName() string {
	if m.Spec.Pooling != model.NoPooling {
		return ""
	}
	if m.Source.Tensor(model.Output) != nil {
		return model.Output
	}
	return model.Embedding
}

// StateWidth returns the size of one of the states that Advance returns.
func (m *Model) StateWidth() int {
	if m.guest != nil {
		return m.Spec.Vocabulary
	}
	return m.Spec.Width
}

// Logits turns final states, [tokens][StateWidth], into logits, [tokens][Vocabulary].
func (m *Model) Logits(states, logits []float32) error {
	if m.guest != nil {
		copy(logits, states)
		return nil
	}
	if err := m.loadHead(); err != nil {
		return err
	}
	m.buffers.terms = append(m.buffers.terms[:0], term{m.head, len(states) / m.Spec.Width, states, logits})
	m.multiplyTerms(m.buffers.terms)
	return m.Err()
}

func (m *Model) loadHead() error {
	if m.head != nil {
		return nil
	}
	if m.HeadName() == "" {
		return fmt.Errorf("%s embeds or ranks texts, and predicts no tokens: use a language model", m.Source.Name)
	}
	l := loader{model: m, card: m.headCard(), apart: m.splits()}
	head := l.rows(m.HeadName(), "output.bias", 0, m.Spec.Vocabulary)
	if l.err = cmp.Or(m.Err(), l.err); l.err == nil {
		m.head = head
	}
	return l.err
}
