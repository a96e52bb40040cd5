package reply

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Summarizer runs a model that embeds or ranks.
type Summarizer struct {
	Language *prompt.Language
	model    *engine.Model
	inputs   *prompt.Inputs
	session  *engine.Session
}

// SummaryOptions says how long a Summarizer's inputs may be.
type SummaryOptions struct {
	// Context, if not 0, takes the place of the model's own limit.
	Context int
	// Truncate cuts a longer input, which is otherwise a prompt.TooLongError.
	Truncate bool
	Progress job.Progress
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

// NewSummarizer loads the model.
func NewSummarizer(ctx context.Context, m *engine.Model, o SummaryOptions) (*Summarizer, error) {
	l, err := prompt.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	limit, err := l.MaxLength(m.Spec.Context)
	if err != nil {
		return nil, err
	}
	if o.Context > limit && o.Context <= m.Spec.Context {
		o.Progress.Warnf("a context of %d tokens is longer than the %d that %s is meant for",
			o.Context, limit, m.Source.Name)
	}
	if o.Context > 0 {
		limit, err = m.ChunkLength(o.Context, o.Progress)
		if err != nil {
			return nil, err
		}
	}
	inputs, err := l.Inputs(limit, prompt.Truncation{Allowed: o.Truncate})
	if err != nil {
		return nil, err
	}
	session, err := m.NewSession(ctx)
	if err != nil {
		return nil, err
	}
	return &Summarizer{Language: l, model: m, inputs: inputs, session: session}, nil
}

// Embed takes the text as plain.
func (s *Summarizer) Embed(ctx context.Context, text string) (Embedded, error) {
	all, err := s.EmbedAll(ctx, []string{text})
	if err != nil {
		return Embedded{}, err
	}
	return all[0], nil
}

// EmbedAll checks all the texts before it runs any.
func (s *Summarizer) EmbedAll(ctx context.Context, texts []string) (all []Embedded, err error) {
	inputs := make([][]int32, len(texts))
	for i, text := range texts {
		inputs[i], err = s.inputs.Text(text)
		if err != nil && len(texts) == 1 {
			return nil, fmt.Errorf("the text: %w", err)
		} else if err != nil {
			return nil, fmt.Errorf("text %d: %w", i+1, err)
		}
	}
	for _, tokens := range inputs {
		embedding, err := s.session.Summarize(ctx, tokens)
		if err != nil {
			return nil, err
		}
		all = append(all, Embedded{slices.Clone(embedding), len(tokens)})
	}
	return all, nil
}

// Rank scores documents for a query.
func (s *Summarizer) Rank(ctx context.Context, query string, documents []string) (r Ranked, err error) {
	pair, err := s.inputs.Pairs(query)
	if err != nil {
		return r, fmt.Errorf("the query: %w", err)
	}
	for i, document := range documents {
		tokens, err := pair(document)
		if err != nil {
			return r, fmt.Errorf("document %d with the query: %w", i+1, err)
		}
		logit, err := s.session.Summarize(ctx, tokens)
		if err != nil {
			return r, err
		}
		r.Scores = append(r.Scores, s.model.Relevance(logit[0]))
		r.PromptTokens += len(tokens)
	}
	return r, nil
}
