package engine

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// Session is one sequence, with the KV cache of the tokens it has seen.
type Session struct {
	model  *Model
	tokens []int32
	// images is the layout of at least so many of the first tokens.
	images  softtoken.Layout
	laidOut int

	logits []float32
	long   bool
	step   [1]Step // for Next, which must allocate nothing

	caches     []*matmul.Cache // for zq's engine: see hostCaches
	recurrence *recurrence     // nil without a recurrent state
	// These are for llama.cpp.
	sequence llamacpp.Sequence
	snapshot []byte

	pages                  []*Page
	hostPages, windowPages [][]byte
	gpuPages               [][]gpu.Memory // for each GPU that has a share
	// layout is for zq's engine. If the session sheds, its first pages have no window part: shed counts those.
	layout *pageLayout
	sheds  bool
	shed   int
}

var errNoTokens = errors.New("the prompt has no tokens: give some text")

// NewSession starts a sequence. The first one loads all of the model's blocks.
func (m *Model) NewSession(ctx context.Context) (*Session, error) {
	s := &Session{model: m}
	if err := m.backend.start(ctx, s); err != nil {
		return nil, err
	}
	return s, nil
}

// Tokens returns what the session has seen. The caller must not change it.
func (s *Session) Tokens() []int32 { return s.tokens }

// Truncate forgets all but the given number of tokens. A recurrent state may have to go back further, which Tokens
// then shows. It can stop where the last step began, within that step if it was short and all Wanted, at a Mark,
// and at the places that Next keeps. See also KeepOnlyWindow.
func (s *Session) Truncate(tokens int) {
	if tokens >= len(s.tokens) {
		return
	}
	if s.recurrence != nil {
		tokens = s.rewind(tokens)
	}
	s.tokens = s.tokens[:s.rewindWindow(tokens)]
	s.laidOut = min(s.laidOut, len(s.tokens))
}

// Clear forgets all. A session that is no longer needed must be cleared, since llama.cpp keeps its cache until then.
func (s *Session) Clear() {
	if s == nil {
		return
	}
	s.Truncate(0)
	s.images = nil
	s.model.backend.cleared(s)
}

// Expect prepares for a sequence of some length. If that changes Model.IsLong, the session
// forgets all, since every key changes.
func (s *Session) Expect(tokens int) {
	if long := s.model.IsLong(tokens); long != s.long {
		s.long = long
		s.Truncate(0)
	}
}

// Next returns the logits of the token after sequence, which stay valid until the
// next call. It computes only what follows the prefix shared with the last call.
func (s *Session) Next(ctx context.Context, sequence []int32) ([]float32, error) {
	if len(sequence) == 0 {
		return nil, errNoTokens
	}
	s.Expect(len(sequence))
	shared := commonPrefix(s.tokens, sequence[:len(sequence)-1])
	s.Truncate(shared)
	var points SnapshotPoints
	if s.recurrence != nil && len(s.tokens) < len(sequence)-1 {
		points = PointsOf(len(sequence), shared)
	}
	for {
		images, err := s.imagesWith(sequence[len(s.tokens):])
		if err != nil {
			return nil, err
		}
		end := points.Cut(len(s.tokens), min(len(sequence), len(s.tokens)+batchTokens))
		end = min(images.Cut(len(s.tokens), end), len(sequence))
		s.step[0] = Step{Session: s, Tokens: sequence[len(s.tokens):end]}
		if end == len(sequence) {
			s.step[0].Wanted = 1
			return s.finish(ctx, s.step[:])
		}
		if _, err := s.model.Advance(ctx, s.step[:]...); err != nil {
			return nil, err
		}
		if points.Has(end) {
			s.Mark()
		}
	}
}

// finish takes the session's one step, and returns its logits.
func (s *Session) finish(ctx context.Context, step []Step) ([]float32, error) {
	if s.recurrence != nil && len(s.tokens)%matmul.PagePositions == 0 && len(step[0].Tokens) == step[0].Wanted {
		s.keep(&s.recurrence.recent, RecentSnapshots)
	}
	s.logits = matmul.Grow(s.logits, step[0].Wanted*s.model.Spec.Vocabulary)
	return s.logits, s.model.Predict(ctx, step, s.logits)
}

func commonPrefix(a, b []int32) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}

// Step is tokens to add to a session.
type Step struct {
	Session *Session
	Tokens  []int32
	// Wanted is the number of last tokens whose final states are needed.
	Wanted int
}

// Advance takes steps of different sessions, of m or its variants, through the model together, so that the
// weights are read once. It returns the wanted states in order, [tokens][StateWidth], for
// Logits; they are valid until the model next runs. After an error the sessions are
// as they were.
func (m *Model) Advance(ctx context.Context, steps ...Step) ([]float32, error) {
	beginSteps(steps)
	states, err := m.backend.advance(ctx, steps)
	if err != nil {
		return nil, err
	}
	endSteps(steps)
	return states, nil
}

// Predict is Advance and then Logits, with the same bits. Each step's rows have the size of its own model's vocabulary.
func (m *Model) Predict(ctx context.Context, steps []Step, logits []float32) error {
	if n := m.Native(); n != nil && n.predictsOnGPU(steps) {
		beginSteps(steps)
		if err := n.predictOnGPU(ctx, steps, logits); err != nil {
			return err
		}
		endSteps(steps)
		return nil
	}
	states, err := m.Advance(ctx, steps...)
	if err != nil {
		return err
	}
	return m.backend.logits(steps, states, logits)
}

func beginSteps(steps []Step) {
	for _, s := range steps {
		s.Session.beginStep(s)
	}
}

func endSteps(steps []Step) {
	for _, s := range steps {
		s.Session.endStep(s)
		s.Session.tokens = append(s.Session.tokens, s.Tokens...)
	}
}
