package engine

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/matmul"
)

// Session is one sequence, with the KV cache of the tokens it has seen.
type Session struct {
	model  *Model
	tokens []int32
	logits []float32
	long   bool
	step   [1]Step // for Next, which must allocate nothing

	caches   []*matmul.Cache // for zq's engine: see hostCaches
	sequence llamacpp.Sequence

	pages     []*Page
	hostPages [][]byte
	gpuPages  [][]gpu.Memory // for each GPU that has a share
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

// Truncate forgets all but the given number of tokens.
func (s *Session) Truncate(tokens int) { s.tokens = s.tokens[:min(tokens, len(s.tokens))] }

// Clear forgets all. A session that is no longer needed must be cleared, since llama.cpp keeps its cache until then.
func (s *Session) Clear() {
	if s == nil {
		return
	}
	s.Truncate(0)
	s.model.backend.cleared(s)
}

// Expect prepares for a sequence of some length. If that changes Model.IsLong, the session
// forgets all, since every key changes.
func (s *Session) Expect(tokens int) {
	if long := s.model.IsLong(tokens); long != s.long {
		s.long, s.tokens = long, s.tokens[:0]
	}
}

// Next returns the logits of the token after sequence, which stay valid until the
// next call. It computes only what follows the prefix shared with the last call.
func (s *Session) Next(ctx context.Context, sequence []int32) ([]float32, error) {
	if len(sequence) == 0 {
		return nil, errNoTokens
	}
	s.Expect(len(sequence))
	shared := 0
	for shared < min(len(s.tokens), len(sequence)-1) && s.tokens[shared] == sequence[shared] {
		shared++
	}
	s.Truncate(shared)
	for len(sequence)-len(s.tokens) > batchTokens {
		batch := sequence[len(s.tokens):][:batchTokens]
		if _, err := s.model.Advance(ctx, Step{Session: s, Tokens: batch}); err != nil {
			return nil, err
		}
	}
	s.step[0] = Step{Session: s, Tokens: sequence[len(s.tokens):], Wanted: 1}
	state, err := s.model.Advance(ctx, s.step[:]...)
	if err != nil {
		return nil, err
	}
	s.logits = matmul.Grow(s.logits, s.model.Spec.Vocabulary)
	return s.logits, s.model.Logits(state, s.logits)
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
	states, err := m.backend.advance(ctx, steps)
	if err != nil {
		return nil, err
	}
	for _, s := range steps {
		s.Session.tokens = append(s.Session.tokens, s.Tokens...)
	}
	return states, nil
}
