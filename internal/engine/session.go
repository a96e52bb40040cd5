package engine

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/matrix"
)

// Session is one sequence, with the keys and values of the tokens it has seen.
type Session struct {
	model  *Model
	cache  *matrix.Cache
	tokens []int32
	logits []float32
	long   bool
}

var errNoTokens = errors.New("the prompt has no tokens: give some text")

// NewSession starts a sequence. The first one loads all of the model's blocks.
func (m *Model) NewSession(ctx context.Context) (*Session, error) {
	for len(m.resident) < m.Spec.Layers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		w, err := (&loader{model: m, apart: m.splits()}).layer(len(m.resident))
		if err != nil {
			return nil, err
		}
		m.resident = append(m.resident, w)
	}
	return &Session{model: m, cache: m.newCache(m.CacheType, m.Spec.Layers)}, nil
}

// Unload frees the blocks, after which no session may be used.
func (m *Model) Unload() { m.resident, m.shared = nil, nil }

// Tokens returns what the session has seen. The caller must not change it.
func (s *Session) Tokens() []int32 { return s.tokens }

// Truncate forgets all but the given number of tokens.
func (s *Session) Truncate(tokens int) { s.tokens = s.tokens[:min(tokens, len(s.tokens))] }

// PageBytes returns the size of one of a session's pages.
func (m *Model) PageBytes() int { return m.newCache(m.CacheType, m.Spec.Layers).PageBytes() }

// Borrow gives the session another's pages to use. It writes only at the positions of new tokens.
func (s *Session) Borrow(pages [][]byte) { s.cache.Borrow(pages) }

// Assume says that the borrowed pages hold the keys and values of these tokens.
func (s *Session) Assume(tokens []int32) { s.tokens = append(s.tokens[:0], tokens...) }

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
		if _, err := s.model.Advance(ctx, Step{Session: s, Tokens: sequence[len(s.tokens):][:batchTokens]}); err != nil {
			return nil, err
		}
	}
	state, err := s.model.Advance(ctx, Step{Session: s, Tokens: sequence[len(s.tokens):], Wanted: 1})
	if err != nil {
		return nil, err
	}
	s.logits = matrix.Grow(s.logits, s.model.Spec.Vocabulary)
	return s.logits, s.model.Logits(state, s.logits)
}

// Step is tokens to add to a session.
type Step struct {
	Session *Session
	Tokens  []int32
	// Wanted is the number of last tokens whose final states are needed.
	Wanted int
}

// batch is the buffers of Advance.
type batch struct {
	hidden []float32
	spans  []span
}

// Advance takes steps of different sessions, of m or its variants, through the model together, so that the
// weights are read once. It returns the wanted states in order, [tokens][Width], for
// Logits; they are valid until the model next runs. After an error the sessions are
// as they were.
func (m *Model) Advance(ctx context.Context, steps ...Step) ([]float32, error) {
	b, width, tokens := &m.batch, m.Spec.Width, 0
	b.spans = b.spans[:0]
	for _, s := range steps {
		b.spans = append(b.spans, span{Span: matrix.Span{Cache: s.Session.cache, Position: len(s.Session.tokens), Tokens: len(s.Tokens)}, long: s.Session.long})
		tokens += len(s.Tokens)
	}
	b.hidden = matrix.Grow(b.hidden, tokens*width)
	rest := b.hidden
	for _, s := range steps {
		if err := s.Session.model.embed(s.Tokens, len(s.Session.tokens), rest[:len(s.Tokens)*width]); err != nil {
			return nil, err
		}
		rest = rest[len(s.Tokens)*width:]
	}
	var states []float32
	for index, w := range m.resident {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		for i, s := range steps {
			if b.spans[i].weights = s.Session.model.resident[index]; index == len(m.resident)-1 {
				b.spans[i].unwanted = len(s.Tokens) - s.Wanted
			}
		}
		states = m.forward(w, pass{hidden: b.hidden, spans: b.spans, layer: index})
	}
	rest = states
	for _, s := range steps {
		m.normalize(rest[:s.Wanted*width], s.Session.model.finalNorm)
		rest = rest[s.Wanted*width:]
		s.Session.tokens = append(s.Session.tokens, s.Tokens...)
	}
	return states, nil
}
