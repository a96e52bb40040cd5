package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/job"
)

// llamaEngine is llama.cpp, in the place of the blocks and the head. It shows no final states: what
// Advance returns for Logits is the logits.
type llamaEngine struct {
	*llamacpp.Model
	model  *Model
	route  Route
	folder string // of a temporary file, or ""
	steps  []llamacpp.Step
	output []float32
	inputs [][]string // for SharedInputs
	uses   map[string]int
	// files are those that llama.cpp has mapped, to see whether they change under it.
	files []*mmap.File
}

// llama returns nil if zq's own engine runs the model.
func (m *Model) llama() *llamaEngine {
	l, _ := m.backend.(*llamaEngine)
	return l
}

func (m *Model) openLlama(ctx context.Context, c Choice, s job.Settings) error {
	l := &llamaEngine{model: m, route: c.Route}
	o, err := llamaOptions(m.Source, c, s)
	if err != nil {
		return err
	}
	c.Spec.Rope.ShortContext = 0 // llama.cpp chooses the rope by the size of its cache
	defer l.removeFile()         // a mapped file needs no name, except on Windows
	path, err := l.openFiles(ctx)
	if err == nil {
		l.Model, err = llamacpp.Open(path, o)
	}
	if err != nil {
		l.closeFiles()
		return err
	}
	m.backend = l
	l.warnOfDifferences(s.Progress)
	note := fmt.Sprintf("computing with %s on %s", llamacpp.Describe(), m.Device())
	if c.GPUs != nil {
		note += fmt.Sprintf(", %d of %d blocks", max(0, o.GPUBlocks-1), c.Spec.Layers)
	}
	if c.passedOver != nil {
		note += fmt.Sprint(", since ", c.passedOver)
	}
	s.Progress.Notef("%s", note)
	return nil
}

// openFiles returns the path of the model as a GGUF, which it writes if there is none.
func (l *llamaEngine) openFiles(ctx context.Context) (path string, err error) {
	src := l.model.Source
	if src.Stored() != "" {
		for _, shard := range src.Paths {
			file, err := mmap.Open(shard)
			if err != nil {
				return "", err
			}
			l.files = append(l.files, file)
		}
		return src.Stored(), nil
	}
	l.folder, err = os.MkdirTemp("", "zq-model-")
	if err != nil {
		return "", err
	}
	path = filepath.Join(l.folder, "model.gguf")
	if err := src.Store(ctx, path); err != nil {
		return "", fmt.Errorf("llama.cpp reads only GGUF files, "+
			"so set TMPDIR to a folder with room for one, or give one: %w", err)
	}
	return path, nil
}

func (l *llamaEngine) warnOfDifferences(progress job.Progress) {
	src := l.model.Source
	spec, err := Check(src)
	if err != nil {
		return
	}
	if typesTokens(src, spec) {
		progress.Warnf("llama.cpp does not tell %s where the document begins, which spoils its scores: use --engine zq",
			src.Name)
	}
	if spec.Window.IgnoredByLlamaCpp() {
		progress.Warnf("llama.cpp ignores the sliding window of %s, "+
			"so past %d tokens it differs from the original: use --engine zq", src.Name, spec.Window.Size)
	}
}

// unchanged is asked before a pass, since llama.cpp would crash on a file that is cut short,
// and again after it.
func (l *llamaEngine) unchanged() error {
	for _, file := range l.files {
		if err := file.Check(); err != nil {
			return err
		}
	}
	return nil
}

func (l *llamaEngine) closeFiles() {
	for _, file := range l.files {
		_ = file.Close() // it was only read
	}
}

func (l *llamaEngine) removeFile() {
	if l.folder != "" {
		_ = os.RemoveAll(l.folder) // close tries again
	}
}

func (l *llamaEngine) close() {
	l.Close()
	l.closeFiles()
	l.removeFile()
}

// configure passes on the fields that a caller may have set.
func (l *llamaEngine) configure() error {
	m := l.model
	setup, s := llamacpp.Setup{Cache: m.CacheType}, m.Steering
	if s.Scale != 0 && (s.Remove || s.Directions[0] != nil) {
		return m.NeedsOwn("steering by a raw file")
	}
	for layer := 1; s.Scale != 0 && layer < m.Spec.Layers; layer++ {
		vector := make([]float32, m.Spec.Width)
		for i, v := range s.Directions[layer] {
			vector[i] = s.Scale * v
		}
		setup.SteeringVectors = append(setup.SteeringVectors, vector...)
	}
	l.Configure(setup)
	return nil
}

func (l *llamaEngine) start(context.Context, *Session) error { return l.configure() }

func (l *llamaEngine) advance(ctx context.Context, steps []Step) ([]float32, error) {
	l.steps = l.steps[:0]
	for _, s := range steps {
		known := s.Session.tokens
		if err := l.model.checkTokens(s.Tokens, len(known)); err != nil { // llama.cpp would abort
			return nil, err
		}
		l.steps = append(l.steps, llamacpp.Step{
			Sequence: &s.Session.sequence, Tokens: append(known, s.Tokens...), Known: len(known), Wanted: s.Wanted,
		})
	}
	if err := l.unchanged(); err != nil {
		return nil, err
	}
	var err error
	l.output, err = l.Decode(ctx, l.steps, l.output[:0])
	return l.output, cmp.Or(l.unchanged(), err)
}

func (l *llamaEngine) stateWidth() int { return l.model.Spec.Vocabulary }

func (*llamaEngine) logits(_ []Step, states, logits []float32) error {
	copy(logits, states)
	return nil
}

// whole runs one text. What it returns for a model that pools is for Summary.
func (l *llamaEngine) whole(ctx context.Context, tokens []int32, w *llamacpp.Watcher) ([]float32, error) {
	m := l.model
	if err := cmp.Or(m.checkTokens(tokens, 0), l.unchanged()); err != nil {
		return nil, err
	}
	if err := l.configure(); err != nil {
		return nil, err
	}
	result, err := l.Whole(ctx, tokens, w)
	err = cmp.Or(l.unchanged(), err)
	if err != nil || m.Spec.Pooling != arch.Rank {
		return result, err
	}
	if m.ranksByAnswer() && len(result) > 1 { // it gives the chances of yes and no
		result[0] = float32(math.Log(max(float64(result[0]), 1e-38) / max(float64(result[1]), 1e-38)))
	}
	return result[:1], nil
}

func (l *llamaEngine) summarize(ctx context.Context, _ *Session, tokens []int32) ([]float32, error) {
	return l.whole(ctx, tokens, nil)
}

// pool has nothing to do, since llama.cpp has pooled the states.
func (*llamaEngine) pool(states []float32) ([]float32, error) { return states, nil }

func (l *llamaEngine) paged() bool { return l.Rewinds() || l.stateBytes() > 0 }

// stateBytes leaves it to the next pass to say why llama.cpp cannot run.
func (l *llamaEngine) stateBytes() int {
	if l.Rewinds() {
		return 0
	}
	_ = l.configure()
	return l.SnapshotBytes()
}

// state copies it out of llama.cpp.
func (l *llamaEngine) state(s *Session) []byte {
	if s.snapshot == nil {
		s.snapshot = make([]byte, l.stateBytes())
	}
	if len(s.tokens) > 0 {
		l.Snapshot(&s.sequence, len(s.tokens), s.snapshot)
	}
	return s.snapshot
}

// hostPageBytes leaves it to the next pass to say why llama.cpp cannot run.
func (l *llamaEngine) hostPageBytes() int {
	_ = l.configure()
	bytes, _ := l.PageBytes(matmul.PagePositions)
	return bytes
}

func (l *llamaEngine) assumed(s *Session) {
	if l.paged() {
		pages := s.hostPages[:(len(s.tokens)+matmul.PagePositions-1)/matmul.PagePositions]
		l.Load(&s.sequence, pages, matmul.PagePositions, s.snapshot)
	}
}

func (l *llamaEngine) seal(s *Session, depth int) {
	first := depth * matmul.PagePositions
	l.Save(&s.sequence, first, min(len(s.tokens), first+matmul.PagePositions), s.hostPages[depth])
}

func (l *llamaEngine) cleared(s *Session) { l.Forget(&s.sequence) }

// llamaArithmetic names what llama.cpp's results depend on.
func llamaArithmetic(r Route, splitMode string) string {
	text := llamacpp.Arithmetic() + r.DeviceNames()
	if strings.EqualFold(splitMode, "tensor") { // its pages lie otherwise
		text += "tensor"
	}
	return fmt.Sprintf("llama-%.4x", sha256.Sum256([]byte(text)))
}
