package zq

import (
	"context"
	"errors"
	"fmt"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/prompt"
)

// Embeddings has a vector of length 1 for each text, in their order.
type Embeddings struct {
	Vectors [][]float32
	Usage   Usage
}

// Ranking has a score for each document, in their order. Higher is more relevant: it is a
// probability for Qwen3-Reranker, and a logit for BERT.
type Ranking struct {
	Scores []float32
	Usage  Usage
}

// Embed returns a text's embedding, of length 1. It needs an embedding model.
func (m *Model) Embed(ctx context.Context, text string) ([]float32, error) {
	all, err := m.EmbedBatch(ctx, []string{text})
	if err != nil {
		return nil, err
	}
	return all.Vectors[0], nil
}

// EmbedBatch is Embed for several texts, with the same bits. It checks them all before it runs any.
func (m *Model) EmbedBatch(ctx context.Context, texts []string) (Embeddings, error) {
	if err := m.enter(ctx); err != nil {
		return Embeddings{}, err
	}
	defer m.leave()
	if m.summarizer == nil || m.engine.Spec.Pooling == arch.Rank {
		return Embeddings{}, fmt.Errorf(
			"%s is not an embedding model: use one such as sentence-transformers/all-MiniLM-L6-v2",
			m.engine.Source.Name)
	}
	embedded, err := m.summarizer.EmbedAll(ctx, texts)
	if err != nil {
		return Embeddings{}, withTruncateAdvice(err)
	}
	var all Embeddings
	for _, one := range embedded {
		all.Vectors = append(all.Vectors, one.Embedding)
		all.Usage.PromptTokens += one.PromptTokens
	}
	return all, nil
}

// Rerank scores documents for a query. It needs a ranking model.
func (m *Model) Rerank(ctx context.Context, query string, documents []string) (Ranking, error) {
	if err := m.enter(ctx); err != nil {
		return Ranking{}, err
	}
	defer m.leave()
	if m.summarizer == nil || m.engine.Spec.Pooling != arch.Rank {
		return Ranking{}, fmt.Errorf(
			"%s is not a ranking model: use one such as cross-encoder/ms-marco-MiniLM-L6-v2", m.engine.Source.Name)
	}
	ranked, err := m.summarizer.Rank(ctx, query, documents)
	if err != nil {
		return Ranking{}, withTruncateAdvice(err)
	}
	return Ranking{ranked.Scores, Usage{PromptTokens: ranked.PromptTokens}}, nil
}

func withTruncateAdvice(err error) error {
	if _, tooLong := errors.AsType[*prompt.TooLongError](err); tooLong {
		return fmt.Errorf("%w: shorten or split it, or open the model with the option to truncate", err)
	}
	return err
}
