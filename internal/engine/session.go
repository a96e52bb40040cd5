package engine

import (
	"context"
	"errors"

	"github.com/zenlm/zq/internal/matrix"
)

// Session is one sequence, with the keys and values of the tokens it has seen.
type Session struct {
	model          *Model
	caches         [][]*matrix.Cache // [layer][KV head]
	tokens         []int32
	hidden, logits []float32
}

// NewSession starts a sequence. The first one loads all of the model's blocks.
func (m *Model) NewSession(ctx context.Context) (*Session, error) {
	for len(m.resident) < m.Spec.Layers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		w, err := m.loadLayer(len(m.resident))
		if err != nil {
			return nil, err
		}
		m.resident = append(m.resident, w)
	}
	s := &Session{model: m, logits: matrix.Grow(nil, m.Spec.Vocabulary)}
	for range m.resident {
		s.caches = append(s.caches, m.newCache())
	}
	return s, nil
}

// Next returns the logits of the token after sequence, which stay valid until the
// next call. It computes only what follows the prefix shared with the last call.
func (s *Session) Next(ctx context.Context, sequence []int32) ([]float32, error) {
	if len(sequence) == 0 {
		return nil, errors.New("the prompt has no tokens: give some text")
	}
	shared := 0
	for shared < min(len(s.tokens), len(sequence)-1) && s.tokens[shared] == sequence[shared] {
		shared++
	}
	s.tokens = s.tokens[:shared]

	m := s.model
	for len(s.tokens) < len(sequence) {
		position := len(s.tokens)
		batch := sequence[position:min(len(sequence), position+batchTokens)]
		s.hidden = matrix.Grow(s.hidden, len(batch)*m.Spec.Width)
		if err := m.embed(batch, position, s.hidden); err != nil {
			return nil, err
		}
		for index, w := range m.resident {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			p := pass{hidden: s.hidden, position: position, cache: s.caches[index]}
			if index == len(m.resident)-1 {
				p.unwanted = min(len(batch), len(sequence)-1-position)
			}
			m.forward(w, p)
		}
		s.tokens = append(s.tokens, batch...)
	}
	return s.logits, m.Logits(m.normed(s.hidden[len(s.hidden)-m.Spec.Width:], m.finalNorm), s.logits)
}
