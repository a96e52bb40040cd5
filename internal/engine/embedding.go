package engine

import (
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/source"
)

// embedding is what, besides the tokens' own rows, makes the first state.
type embedding struct {
	scale     float32
	positions *source.Tensor
	types     []float32 // [types][Width]
	// separator ends a ranker's query. The tokens after it are of the second type.
	separator int32
	norm      *norm
}

func (l *loader) embedding() embedding {
	src, spec := l.model.Source, l.model.Spec
	e := embedding{scale: 1, positions: src.Tensor(model.Positions), types: l.vector("token_types.weight"), separator: -1, norm: l.norm("token_embd_norm")}
	if spec.ScaledEmbedding {
		e.scale = float32(math.Sqrt(float64(spec.Width)))
	}
	if id, ok := src.Meta.Int("tokenizer.ggml.seperator_token_id"); ok && typesTokens(spec) {
		e.separator = int32(id)
	}
	return e
}

// typesTokens reports whether a model is told which tokens are the document's. llama.cpp does not tell it.
func typesTokens(spec *model.Spec) bool { return spec.Pooling == model.Rank && spec.TokenTypes > 1 }

// IgnoreTokenTypes makes a ranker compute what it does in llama.cpp.
func (m *Model) IgnoreTokenTypes() { m.embedding.separator = -1 }

// embed fills hidden, [tokens][Width], for tokens that start at position.
func (m *Model) embed(tokens []int32, position int, hidden []float32) error {
	err := m.lookUp(tokens, position, hidden)
	m.normalize(hidden, m.embedding.norm)
	return err
}

// lookUp is embed without the norm.
func (m *Model) lookUp(tokens []int32, position int, hidden []float32) error {
	if err := m.checkLength(position + len(tokens)); err != nil {
		return err
	}
	b, e, width, table := &m.buffers, &m.embedding, m.Spec.Width, m.Source.Tensor(model.Embedding)
	kind := e.types
	for i, token := range tokens {
		if token < 0 || int(token) >= m.Spec.Vocabulary {
			return fmt.Errorf("token %d is outside the %d rows of %s: the tokenizer does not belong to these weights", token, m.Spec.Vocabulary, table.Name)
		}
		row := hidden[i*width:][:width]
		if err := table.Floats(int(token), 1, row, &b.raw); err != nil {
			return err
		}
		if e.scale != 1 {
			simd.Affine(row, row, 0, e.scale)
		}
		if kind != nil {
			if simd.Add(row, kind); token == e.separator {
				kind = e.types[width:]
			}
		}
	}
	if e.positions == nil {
		return nil
	}
	b.normed = matrix.Grow(b.normed, len(hidden))
	if err := e.positions.Floats(position, len(tokens), b.normed, &b.raw); err != nil {
		return err
	}
	simd.Add(hidden, b.normed)
	return nil
}
