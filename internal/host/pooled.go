package host

import (
	"context"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model"
)

// MaxTexts limits those of one request to embed or rank.
const MaxTexts = 2048

// Summaries has a result for each text.
type Summaries struct {
	Model  string
	Values [][]float32
	Tokens int
}

// Embedding asks for vectors of length 1.
type Embedding struct {
	Model string
	Texts []Prompt
	// Dimensions, if not 0, keeps only so many values. Truncate cuts a text that is too long.
	Dimensions int
	Truncate   bool
}

// Embed takes the texts as plain.
func (h *Host) Embed(ctx context.Context, r Embedding) (s Summaries, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) (err error) {
		switch spec := m.engine.Spec; {
		case spec.Pooling == model.NoPooling || spec.Pooling == model.Rank:
			return Invalid("model", "%s is not an embedding model: name one that is", m.entry.name)
		case r.Dimensions > spec.Width:
			return Invalid("dimensions", "%s has %d dimensions, not %d", m.entry.name, spec.Width, r.Dimensions)
		}
		s, err = h.summarize(ctx, m, "input", len(r.Texts), func(i int) (tokens []int32, err error) {
			if tokens = r.Texts[i].Tokens; tokens == nil {
				tokens, err = m.language.Prompt(r.Texts[i].Text, false)
			}
			if r.Truncate && len(tokens) > m.context {
				tokens = append(tokens[:m.context-1], tokens[len(tokens)-1]) // which may be a marker
			}
			return tokens, err
		})
		return err
	})
	for i := 0; r.Dimensions > 0 && i < len(s.Values); i++ {
		s.Values[i] = s.Values[i][:r.Dimensions]
		engine.ToUnitLength(s.Values[i])
	}
	return s, err
}

// Rank gives each document one value, its score.
func (h *Host) Rank(ctx context.Context, name, query string, documents []string) (s Summaries, err error) {
	err = h.use(ctx, name, func(m *loaded) (err error) {
		if m.engine.Spec.Pooling != model.Rank {
			return Invalid("model", "%s is not a ranking model: name one that is", m.entry.name)
		}
		s, err = h.summarize(ctx, m, "documents", len(documents), func(i int) ([]int32, error) { return m.language.Pair(query, documents[i]) })
		for _, value := range s.Values {
			value[0] = m.engine.Relevance(value[0])
		}
		return err
	})
	return s, err
}

// summarize checks all texts before it runs any.
func (h *Host) summarize(ctx context.Context, m *loaded, param string, count int, tokenize func(i int) ([]int32, error)) (s Summaries, err error) {
	if s.Model = m.entry.name; count == 0 || count > MaxTexts {
		return s, Invalid(param, "%s must have from 1 to %d texts, and has %d", param, MaxTexts, count)
	}
	texts := make([][]int32, count)
	for i := range texts {
		if texts[i], err = tokenize(i); err != nil {
			return s, Invalid(param, "%v", err)
		}
		if err := m.fits(param, texts[i], 0); err != nil {
			return s, err
		}
		s.Tokens += len(texts[i])
	}
	session, err := m.session()
	for i := 0; err == nil && i < count; i++ {
		var value []float32
		h.turn.Lock()
		value, err = session.Summarize(ctx, texts[i])
		h.turn.Unlock()
		if err == nil {
			s.Values = append(s.Values, value)
		}
	}
	h.Metrics.tokens.WithLabelValues("prompt").Add(float64(s.Tokens))
	return s, err
}
