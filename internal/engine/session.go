package engine

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/llamacpp"
	"github.com/zenlm/zq/internal/matrix"
)

// Session is one sequence, with the keys and values of the tokens it has seen.
type Session struct {
	model  *Model
	cache  *matrix.Cache
	tokens []int32
	logits []float32
	long   bool

	sequence llamacpp.Sequence

	pages     []*Page
	hostPages [][]byte
	cardPages [][]gpu.Memory // for each card that has a share
}

var errNoTokens = errors.New("the prompt has no tokens: give some text")

// NewSession starts a sequence. The first one loads all of the model's blocks.
func (m *Model) NewSession(ctx context.Context) (*Session, error) {
	if m.guest != nil {
		return &Session{model: m}, m.configureGuest()
	}
	if m.resident == nil {
		if err := m.checkRoom(); err != nil {
			return nil, err
		}
	}
	for len(m.resident) < m.Spec.Layers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		w, err := (&loader{model: m, card: m.cardOf(len(m.resident), true), apart: m.splits()}).layer(len(m.resident))
		if err != nil {
			return nil, err
		}
		m.resident = append(m.resident, w)
	}
	return &Session{model: m, cache: m.newCache(m.CacheType, m.hostBlocks())}, nil
}

// Unload frees the blocks, after which no session may be used.
func (m *Model) Unload() {
	m.resident, m.shared = nil, nil
	for _, c := range m.cards {
		c.ForgetGraphs()
		c.Collect()
	}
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
	if s.Truncate(0); s.model.guest != nil {
		s.model.guest.Forget(&s.sequence)
	}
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
// weights are read once. It returns the wanted states in order, [tokens][StateWidth], for
// Logits; they are valid until the model next runs. After an error the sessions are
// as they were.
func (m *Model) Advance(ctx context.Context, steps ...Step) ([]float32, error) {
	if m.guest != nil {
		return m.advanceGuest(ctx, steps)
	}
	b, width, tokens := &m.batch, m.Spec.Width, 0
	b.spans = b.spans[:0]
	for _, s := range steps {
		b.spans = append(b.spans, span{Span: matrix.Span{Cache: s.Session.cache, Position: len(s.Session.tokens), Tokens: len(s.Tokens)}, long: s.Session.long})
		tokens += len(s.Tokens)
		for len(s.Session.pages)*matrix.PagePositions < len(s.Session.tokens)+len(s.Tokens) {
			s.Session.Add(m.NewPage())
		}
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
	for index, w := range m.resident[:m.hostBlocks()] {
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
	if m.hostBlocks() < len(m.resident) {
		states = m.advanceOnCards(steps)
	}
	if err := m.Err(); err != nil {
		return nil, err
	}
	rest = states
	for _, s := range steps {
		m.normalize(rest[:s.Wanted*width], s.Session.model.finalNorm)
		rest = rest[s.Wanted*width:]
		s.Session.tokens = append(s.Session.tokens, s.Tokens...)
	}
	return states, nil
}

// advanceOnCards takes the batch through the rest of the blocks, and returns the wanted states.
func (m *Model) advanceOnCards(steps []Step) []float32 {
	b, share := &m.batch, 0
	for i, s := range steps {
		b.spans[i].unwanted = len(s.Tokens) - s.Wanted
	}
	for _, c := range m.cards {
		if c.first == c.end || len(b.hidden) == 0 {
			continue
		}
		for i, s := range steps {
			if own := b.spans[i]; own.Tokens > 0 {
				c.spans = append(c.spans, gpu.Span{Pages: s.Session.cardPages[share], Position: own.Position, Tokens: own.Tokens, Long: own.long})
			}
		}
		from := 0
		if share++; c.end == len(m.resident) {
			from = b.spans[0].unwanted
		}
		c.run(m, m.resident[c.first:c.end], b.hidden, from, true)
	}
	return pass{spans: b.spans}.gather(b.hidden, m.Spec.Width)
}
