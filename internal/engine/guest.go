package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/zenlm/zq/internal/llamacpp"
	"github.com/zenlm/zq/internal/mapped"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/job"
)

// guest is llama.cpp, in the place of the blocks and the head. It shows no final states: what
// Advance returns for Logits is the logits.
type guest struct {
	llamacpp.Model
	metal  string
	folder string // of a temporary file, or ""
	steps  []llamacpp.Step
	logits []float32
	inputs [][]string // for SharedInputs
	uses   map[string]int
	// files are those that llama.cpp has mapped, to see whether they change under it.
	files []*mapped.File
}

// unchanged is asked before a pass, since llama.cpp would crash on a file that is cut short,
// and again after it.
func (g *guest) unchanged() error {
	for _, file := range g.files {
		if err := file.Check(); err != nil {
			return err
		}
	}
	return nil
}

func (g *guest) closeFiles() {
	for _, file := range g.files {
		_ = file.Close() // it was only read
	}
}

func (m *Model) openGuest(ctx context.Context, c Choice, s job.Settings) (err error) {
	g, path := &guest{metal: c.Metal}, m.Source.Stored()
	o := llamacpp.Options{Threads: s.Threads, Pooling: int(c.Spec.Pooling), ShortContext: c.Spec.Rope.ShortContext}
	if c.Spec.Rope.ShortContext = 0; c.Metal != "" { // llama.cpp chooses the rope by the size of its cache
		o.MetalBlocks = min(*cmp.Or(s.GPULayers, new(math.MaxInt)), c.Spec.Layers+1)
	}
	if path == "" {
		if g.folder, err = os.MkdirTemp("", "zq-model-"); err != nil {
			return err
		}
		defer g.removeFile() // a mapped file needs no name, except on Windows
		path = filepath.Join(g.folder, "model.gguf")
		if err := m.Source.Store(ctx, path); err != nil {
			return fmt.Errorf("llama.cpp reads only GGUF files, so set TMPDIR to a folder with room for one, or give one: %w", err)
		}
	} else {
		for _, shard := range m.Source.Paths {
			file, err := mapped.Open(shard)
			if err != nil {
				g.closeFiles()
				return err
			}
			g.files = append(g.files, file)
		}
	}
	if g.Model, err = llamacpp.Open(path, o); err != nil {
		g.closeFiles()
		return err
	}
	if spec, err := Check(m.Source); err == nil && typesTokens(spec) {
		s.Progress.Warnf("llama.cpp does not tell %s where the document begins, which spoils its scores: use --engine zq", m.Source.Name)
	}
	if spec, err := Check(m.Source); err == nil && spec.Window.IgnoredByLlamaCpp() {
		s.Progress.Warnf("llama.cpp ignores the sliding window of %s, so past %d tokens it differs from the original: use --engine zq",
			m.Source.Name, spec.Window.Size)
	}
	m.embedding.positions = m.Source.Tensor(model.Positions)
	if m.guest = g; c.passedOver != nil {
		s.Progress.Notef("computing with llama.cpp on %s, since %v", m.Device(), c.passedOver)
	} else {
		s.Progress.Notef("computing with llama.cpp on %s", m.Device())
	}
	return nil
}

func (g *guest) removeFile() {
	if g.folder != "" {
		_ = os.RemoveAll(g.folder) // Close tries again
	}
}

// configureGuest passes on the fields that a caller may have set.
func (m *Model) configureGuest() error {
	setup, s := llamacpp.Setup{Cache: m.CacheType}, m.Steering
	if s.Scale != 0 && (s.Remove || s.Directions[0] != nil) {
		return m.NeedsOwn("steering by a raw file")
	}
	for layer := 1; s.Scale != 0 && layer < m.Spec.Layers; layer++ {
		nudge := make([]float32, m.Spec.Width)
		for i, v := range s.Directions[layer] {
			nudge[i] = s.Scale * v
		}
		setup.Nudges = append(setup.Nudges, nudge...)
	}
	m.guest.Configure(setup)
	return nil
}

// checkTokens keeps from llama.cpp what it would abort on.
func (m *Model) checkTokens(tokens []int32, before int) error {
	for _, token := range tokens {
		if token < 0 || int(token) >= m.Spec.Vocabulary {
			return fmt.Errorf("token %d is outside the vocabulary of %d", token, m.Spec.Vocabulary)
		}
	}
	return m.checkLength(before + len(tokens))
}

func (m *Model) advanceGuest(ctx context.Context, steps []Step) (logits []float32, err error) {
	g := m.guest
	g.steps = g.steps[:0]
	for _, s := range steps {
		own := s.Session
		if err := m.checkTokens(s.Tokens, len(own.tokens)); err != nil {
			return nil, err
		}
		g.steps = append(g.steps, llamacpp.Step{Sequence: &own.sequence, Tokens: append(own.tokens, s.Tokens...), Known: len(own.tokens), Wanted: s.Wanted})
	}
	if err := g.unchanged(); err != nil {
		return nil, err
	}
	g.logits, err = g.Decode(ctx, g.steps, g.logits[:0])
	if err := cmp.Or(g.unchanged(), err); err != nil {
		return nil, err
	}
	for i, s := range steps {
		s.Session.tokens = g.steps[i].Tokens
	}
	return g.logits, nil
}

// wholeOnGuest runs one text. What it returns for a model that pools is for Summary.
func (m *Model) wholeOnGuest(ctx context.Context, tokens []int32, w *llamacpp.Watcher) ([]float32, error) {
	if err := cmp.Or(m.checkTokens(tokens, 0), m.guest.unchanged()); err != nil {
		return nil, err
	}
	if err := m.configureGuest(); err != nil {
		return nil, err
	}
	result, err := m.guest.Whole(ctx, tokens, w)
	err = cmp.Or(m.guest.unchanged(), err)
	if err == nil && m.Spec.Pooling == model.Rank {
		if m.ranksByAnswer() && len(result) > 1 { // it gives the chances of yes and no
			result[0] = float32(math.Log(max(float64(result[0]), 1e-38) / max(float64(result[1]), 1e-38)))
		}
		result = result[:1]
	}
	return result, err
}

// guestPageBytes leaves it to the next pass to say why llama.cpp cannot run.
func (m *Model) guestPageBytes() int {
	_ = m.configureGuest()
	bytes, _ := m.guest.PageBytes(matrix.PagePositions)
	return bytes
}

// guestArithmetic names what llama.cpp's results depend on.
func guestArithmetic(metal string) string {
	return fmt.Sprintf("llama-%.4x", sha256.Sum256([]byte(llamacpp.Version+llamacpp.Features()+metal)))
}
