package reply

import (
	"context"
	"fmt"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/job"
)

// Summarizer runs a model that embeds or ranks.
type Summarizer struct {
	model    *engine.Model
	language *language.Language
	session  *engine.Session
	context  int
}

// Embedded is one text's embedding, of length 1.
type Embedded struct {
	Embedding    []float32 `json:"embedding"`
	PromptTokens int       `json:"prompt_tokens"`
}

// Ranked has a score for each document, in their order.
type Ranked struct {
	Scores       []float32 `json:"scores"`
	PromptTokens int       `json:"prompt_tokens"`
}

// NewSummarizer loads the model. A limit of 0 is as many tokens as it was trained on.
func NewSummarizer(ctx context.Context, m *engine.Model, limit int, progress job.Progress) (s *Summarizer, err error) {
	s = &Summarizer{model: m, context: m.Spec.Context}
	if s.language, err = language.Load(m.Source.Meta); err == nil && limit > 0 {
		s.context, err = m.ChunkLength(limit, progress)
	}
	if err == nil {
		s.session, err = m.NewSession(ctx)
	}
	return s, err
}

func (s *Summarizer) run(ctx context.Context, what string, tokens []int32) ([]float32, error) {
	if len(tokens) > s.context {
		return nil, fmt.Errorf("%s has %d tokens, and the context holds %d: shorten or split it", what, len(tokens), s.context)
	}
	return s.session.Summarize(ctx, tokens)
}

// Embed takes the text as plain.
func (s *Summarizer) Embed(ctx context.Context, text string) (Embedded, error) {
	tokens, err := s.language.Prompt(text, false)
	if err != nil {
		return Embedded{}, err
	}
	embedding, err := s.run(ctx, "the text", tokens)
	return Embedded{embedding, len(tokens)}, err
}

// Rank scores documents for a query.
func (s *Summarizer) Rank(ctx context.Context, query string, documents []string) (r Ranked, err error) {
	for i, document := range documents {
		tokens, err := s.language.Pair(query, document)
		if err != nil {
			return r, err
		}
		logit, err := s.run(ctx, fmt.Sprintf("document %d with the query", i+1), tokens)
		if err != nil {
			return r, err
		}
		r.Scores, r.PromptTokens = append(r.Scores, s.model.Relevance(logit[0])), r.PromptTokens+len(tokens)
	}
	return r, nil
}
