package decode

import (
	"math"

	"github.com/zenlm/zq/internal/decode/sample"
)

// leastLogprob stands for minus infinity, which JSON cannot hold.
const leastLogprob = -9999

// TooManyLogprobs returns the error for more than MaxListedLogprobs.
func TooManyLogprobs(wayOut string) error {
	return invalid("logprobs", "the reply would list more than %d log probabilities: %s", MaxListedLogprobs, wayOut)
}

// annotate adds to an event what the request wants to know of a token.
func (s *Sequence) annotate(e *Event, token int32, logits []float32) {
	p := s.plan
	if p.ReturnTokens {
		e.Tokens = []int32{token}
	}
	switch {
	case p.Logprobs == nil || p.chat != nil && p.ends(token):
	case p.AfterSampling:
		value := func(token int32) float64 { return math.Log(s.sampler.Probability(token)) }
		e.Logprobs = []Logprob{p.logprob(token, s.sampler.Candidates(*p.Logprobs), value)}
	default:
		e.Logprobs = []Logprob{p.modelLogprob(token, logits)}
	}
}

// modelLogprob returns a token's log probability before any sampling step.
func (p *Plan) modelLogprob(token int32, logits []float32) Logprob {
	likeliest, total := sample.Likeliest(logits, *p.Logprobs)
	return p.logprob(token, likeliest, func(token int32) float64 { return float64(logits[token]) - total })
}

func (p *Plan) logprob(token int32, likeliest []int32, value func(int32) float64) Logprob {
	of := func(token int32) Logprob {
		bytes := p.vocabulary.pieces[token]
		if bytes == "" {
			bytes = string(p.decoder.Language.Tokenizer.Piece(token))
		}
		return Logprob{Token: token, Bytes: bytes, Value: max(value(token), leastLogprob)}
	}
	own := of(token)
	for _, other := range likeliest {
		own.Likeliest = append(own.Likeliest, of(other))
	}
	return own
}

func (s *Sequence) newEcho() *Echoed {
	p := s.plan
	echo := &Echoed{}
	if p.chat == nil {
		echo.Text = p.Prompts[s.index/p.each()].Text
	}
	if echo.Text == "" {
		echo.Text = p.decoder.Language.Tokenizer.Decode(s.Prompt)
	}
	if p.Logprobs != nil {
		echo.Logprobs = make([]Logprob, len(s.Prompt))
		echo.Logprobs[0] = p.logprob(s.Prompt[0], nil, func(int32) float64 { return 0 })
	}
	return echo
}

// Scores reports whether the sequence wants Score for each token of its prompt but the first, before any Next.
func (s *Sequence) Scores() bool { return s.plan.Echo && s.plan.Logprobs != nil }

// Score takes the logits that predict the prompt's token at a position.
func (s *Sequence) Score(position int, logits []float32) {
	s.echo.Logprobs[position] = s.plan.modelLogprob(s.Prompt[position], logits)
}
