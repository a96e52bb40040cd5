package host

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/prompt"
)

// MaxTexts limits the texts in one request to embed or rank.
const MaxTexts = 2048

// Truncation says whether and how a request's long texts are cut.
type Truncation = prompt.Truncation

// Summaries has a result for each text.
type Summaries struct {
	Model  string
	Values [][]float32
	Tokens int
}

// Embedding asks for vectors of length 1.
type Embedding struct {
	Model string
	Texts []decode.Prompt
	// Dimensions, if not 0, keeps only so many values.
	Dimensions int
	Truncation Truncation
}

// Ranking asks how well each document answers the query.
type Ranking struct {
	Model      string
	Query      string
	Documents  []string
	Truncation Truncation
}

// Embed returns a vector for each text. Spellings of control tokens in the texts stay plain text.
func (h *Host) Embed(ctx context.Context, r Embedding) (s Summaries, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) error {
		switch spec := m.engine.Spec; {
		case spec.Pooling == arch.NoPooling || spec.Pooling == arch.Rank:
			return Invalid("model", "%s is not an embedding model: name one that is", m.entry.name)
		case r.Dimensions > spec.Width:
			return Invalid("dimensions", "%s has %d dimensions, not %d", m.entry.name, spec.Width, r.Dimensions)
		case r.Truncation.QueryTokens > 0 || r.Truncation.DocumentTokens > 0:
			const message = "max_tokens_per_query and max_tokens_per_doc are for ranking: use truncate_prompt_tokens"
			return Invalid("input", message)
		}
		inputs, err := m.language.Inputs(m.context, r.Truncation)
		if err != nil {
			return err
		}
		s, err = h.summarize(ctx, m, "input", len(r.Texts), func(i int) ([]int32, error) {
			if r.Texts[i].Tokens != nil {
				return inputs.Tokens(r.Texts[i].Tokens)
			}
			return inputs.Text(r.Texts[i].Text)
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
func (h *Host) Rank(ctx context.Context, r Ranking) (s Summaries, err error) {
	err = h.use(ctx, r.Model, func(m *loaded) error {
		if m.engine.Spec.Pooling != arch.Rank {
			return Invalid("model", "%s is not a ranking model: name one that is", m.entry.name)
		}
		inputs, err := m.language.Inputs(m.context, r.Truncation)
		if err != nil {
			return err
		}
		pair, err := inputs.Pairs(r.Query)
		if err != nil {
			return Invalid("query", "%v", err)
		}
		s, err = h.summarize(ctx, m, "documents", len(r.Documents), func(i int) ([]int32, error) {
			return pair(r.Documents[i])
		})
		for _, value := range s.Values {
			value[0] = m.engine.Relevance(value[0])
		}
		return err
	})
	return s, err
}

// summarize returns the pooled output for each text. It checks all the texts before it runs any.
func (h *Host) summarize(
	ctx context.Context, m *loaded, param string, count int, tokenize func(i int) ([]int32, error),
) (Summaries, error) {
	s := Summaries{Model: m.entry.name}
	if count == 0 || count > MaxTexts {
		return s, Invalid(param, "%s must have from 1 to %d texts, and has %d", param, MaxTexts, count)
	}
	texts := make([][]int32, count)
	for i := range texts {
		tokens, err := tokenize(i)
		if err == nil {
			err = m.fits(param, tokens)
		}
		if err != nil {
			return s, m.textFault(param, i, err)
		}
		texts[i] = tokens
		s.Tokens += len(tokens)
	}
	session, err := m.session()
	if err != nil {
		return s, err
	}
	h.Metrics.tokens.WithLabelValues("prompt").Add(float64(s.Tokens))
	for _, tokens := range texts {
		h.turn.Lock()
		value, err := session.Summarize(ctx, tokens)
		h.turn.Unlock()
		if err != nil {
			return s, err
		}
		s.Values = append(s.Values, value)
	}
	return s, nil
}

// textFault names the text of a batch that is at fault, so that a client can mend just that one.
func (m *loaded) textFault(param string, index int, err error) error {
	name := fmt.Sprintf("%s[%d]", param, index)
	if _, tooLong := errors.AsType[*prompt.TooLongError](err); !tooLong {
		return Invalid(param, "%s: %v", name, err)
	}
	if m.engine.Spec.Pooling == arch.Rank {
		name += " with the query"
	}
	message := fmt.Sprintf(`%s is too long: %v: shorten or split it, or send "truncate": true`, name, err)
	return &Fault{http.StatusBadRequest, "context_length_exceeded", param, message}
}
