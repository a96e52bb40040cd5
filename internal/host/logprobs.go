package host

import (
	"math"

	"github.com/zenlm/zq/internal/sample"
)

const (
	// lowestLogprob stands for that of an impossible token, since JSON has no infinity.
	lowestLogprob = -9999
	// maxListedLogprobs limits those of one reply, with the likeliest tokens' too. Each takes some 300 bytes on its way.
	maxListedLogprobs = 1 << 19
)

// Logprob is a token's log probability.
type Logprob struct {
	Token int32
	// Bytes is the token's own, which need not be UTF-8.
	Bytes     string
	Value     float64
	Likeliest []Logprob
}

// Echoed is a prompt as the model saw it.
type Echoed struct {
	Text string
	// Logprobs, if they were asked for, has one for each token. Nothing predicts the first, so it has no Value.
	Logprobs []Logprob
}

func tooManyLogprobs(wayOut string) error {
	return Invalid("logprobs", "the reply would list more than %d log probabilities: %s", maxListedLogprobs, wayOut)
}

// checkEcho refuses prompts whose log probabilities would be too many.
func (p *plan) checkEcho() error {
	if !p.Echo || p.Logprobs == nil {
		return nil
	}
	count := 0
	for _, prompt := range p.prompts {
		count += len(prompt) * max(p.Choices, 1) * (1 + *p.Logprobs)
	}
	if count > maxListedLogprobs {
		return tooManyLogprobs("ask for fewer with each token, or send fewer prompts at a time")
	}
	return nil
}

// listed returns a token's entry with those of some others.
func (m *loaded) listed(token int32, others []int32, value func(token int32) float64) Logprob {
	of := func(token int32) Logprob {
		return Logprob{Token: token, Bytes: string(m.language.Tokenizer.Piece(token)), Value: max(value(token), lowestLogprob)}
	}
	own := of(token)
	for _, other := range others {
		own.Likeliest = append(own.Likeliest, of(other))
	}
	return own
}

// logprob returns the model's own, with so many of the likeliest tokens.
func (m *loaded) logprob(token int32, logits []float32, count int) Logprob {
	likeliest, total := sample.Likeliest(logits, count)
	return m.listed(token, likeliest, func(token int32) float64 { return float64(logits[token]) - total })
}

// logprob returns that of the token that was just drawn.
func (c *choice) logprob(token int32) Logprob {
	if !c.AfterSampling {
		return c.model.logprob(token, c.raw, *c.Logprobs)
	}
	return c.model.listed(token, c.sampler.Candidates(*c.Logprobs), func(token int32) float64 {
		return math.Log(c.sampler.Probability(token))
	})
}

// echo prepares the event of the prompt. If that has log probabilities, it returns the function that fills them in.
func (c *choice) echo(number int) (score func(position int, logits []float32)) {
	if !c.Echo {
		return nil
	}
	prompt, tokens := c.Prompts[number], c.prompts[number]
	c.echoed = &Echoed{Text: prompt.Text}
	if prompt.Tokens != nil || prompt.Parts != nil {
		c.echoed.Text = c.model.language.Tokenizer.Decode(tokens)
	}
	if c.Logprobs == nil {
		return nil
	}
	logprobs := make([]Logprob, len(tokens))
	logprobs[0] = c.model.listed(tokens[0], nil, func(int32) float64 { return 0 })
	c.echoed.Logprobs = logprobs
	return func(position int, logits []float32) {
		logprobs[position] = c.model.logprob(tokens[position], logits, *c.Logprobs)
	}
}

// checkEchoed finds the work of damaged weights, which a draw would have reported.
func checkEchoed(e *Echoed) error {
	for _, l := range e.Logprobs {
		if math.IsNaN(l.Value) {
			return sample.ErrNoToken
		}
	}
	return nil
}
