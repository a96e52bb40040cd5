// Package sample picks the next token from logits, with llama.cpp's samplers in llama.cpp's order. Equal
// logits and an equal seed give equal tokens. With the penalties, top-k, top-p, min-p and a fixed temperature
// that holds across platforms too.
package sample

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
)

// Vocabulary is the part of a tokenizer that settings with texts need.
type Vocabulary interface {
	Piece(token int32) []byte
	IsStop(token int32) bool
	EOS() (token int32, added bool)
	Encode(text string, parseSpecial bool) ([]int32, error)
}

// Banned is the logit of a token that cannot be drawn.
var Banned = float32(math.Inf(-1))

// ErrNoToken is the error of a draw in which every token is banned.
var ErrNoToken = errors.New("no token has a finite logit: the model's weights or arithmetic are at fault")

// Chain is checked settings, ready for any number of samplers.
type Chain struct {
	settings Settings
	steps    []step
	// adaptive says that adaptive-p makes the final draw.
	adaptive bool
	bias     map[int32]float32
	breakers []breaker
	words    Vocabulary
}

// NewChain checks the settings for a model with so many logits. What they leave out is Neutral.
func NewChain(s Settings, words Vocabulary, size int) (*Chain, error) {
	if err := s.Check(); err != nil {
		return nil, err
	}
	c := &Chain{settings: s.Over(Neutral(), Settings{Seed: new(rand.Int64())}), words: words}
	c.steps, c.adaptive = stepsOf(c.settings)
	if err := c.sumBiases(size); err != nil {
		return nil, &SettingError{"logit_bias", err.Error()}
	}
	if slices.Contains(c.steps, dryStep) {
		if err := c.readBreakers(); err != nil {
			return nil, &SettingError{"dry_sequence_breakers", "cannot be tokenized: " + err.Error()}
		}
	}
	return c, nil
}

// Settings returns those in force, with nothing left out.
func (c *Chain) Settings() Settings { return c.settings }

// Quick reports whether a draw takes no more than a few passes over the vocabulary.
func (c *Chain) Quick() bool {
	usual := []step{penaltyStep, topKStep, topPStep, minPStep, temperatureStep, greedyStep}
	isUnusual := func(s step) bool { return !slices.Contains(usual, s) }
	return len(c.steps) <= len(usual) && !slices.ContainsFunc(c.steps, isUnusual) && !c.adaptive && len(c.bias) < 1<<12
}

func (c *Chain) sumBiases(size int) error {
	c.bias = make(map[int32]float32, len(c.settings.Bias))
	for token, bias := range c.settings.Bias {
		if token < 0 || int(token) >= size {
			return fmt.Errorf("has the token %d, outside the vocabulary of %d", token, size)
		}
		c.bias[token] = bias
	}
	// The texts are sorted since a sum of floats depends on its order.
	for _, text := range slices.Sorted(maps.Keys(c.settings.TextBias)) {
		tokens, err := c.words.Encode(text, false)
		if err != nil {
			return fmt.Errorf("cannot be tokenized: %w", err)
		}
		for _, token := range tokens {
			c.bias[token] += c.settings.TextBias[text]
		}
	}
	for token, bias := range c.bias {
		if bias <= -100 {
			c.bias[token] = Banned
		} else if !(bias <= largest) {
			return fmt.Errorf("is %v for the token %d: give a finite number", bias, token)
		}
	}
	return nil
}

// Sampler draws the tokens of one sequence. It is not safe for concurrent use.
type Sampler struct {
	*Chain
	random splitMix
	// answered counts the accepted tokens, and recent is a buffer for the counts of a window.
	answered, recent map[int32]int
	dry              dryState
	feedback         feedback

	// During a draw the candidates are dense, the logits of the whole vocabulary, until a step makes it nil
	// and lists them in kept, in order of id. The temperature is not applied to either, but noted in scale.
	dense []float32
	kept  []candidate
	scale float64

	// Buffers are kept between tokens, so that Draw does not allocate.
	changed []float32
	scratch []candidate
}

// NewSampler starts a sequence. Those of one request differ in their number, which is added to the seed.
func (c *Chain) NewSampler(number int) *Sampler {
	return &Sampler{
		Chain: c, random: splitMix(*c.settings.Seed) + splitMix(number),
		answered: map[int32]int{}, recent: map[int32]int{}, feedback: newFeedback(c.settings),
	}
}

// Draw picks a token. logits is [vocabulary] and is not changed; NaN or +Inf in it is an error. history is
// the sequence so far. Of equal logits, the lower id counts as the likelier. A token that is drawn may still be
// turned down: only Accept bears on the next ones.
func (s *Sampler) Draw(logits []float32, history []int32) (int32, error) {
	for id, logit := range logits {
		if !(logit <= math.MaxFloat32) {
			const damage = "the model's weights are damaged or its arithmetic overflowed"
			return 0, fmt.Errorf("the logit of token %d is %v: %s", id, logit, damage)
		}
	}
	s.changed = append(s.changed[:0], logits...)
	s.dense, s.scale = s.changed, 1
	for token, bias := range s.bias {
		s.dense[token] += bias
	}
	if !*s.settings.CountRecent {
		s.penalizeCounts(s.answered)
	}
	if !slices.ContainsFunc(s.dense, func(logit float32) bool { return logit != Banned }) {
		return 0, ErrNoToken
	}
	for _, step := range s.steps {
		s.apply(step, history)
	}
	s.normalize()
	if s.adaptive {
		s.favourTarget()
	}
	return s.draw(), nil
}

// draw walks the candidates by id, so that a slight change of the logits, as on another processor, seldom
// changes the token. Every draw takes one random number, whatever was cut.
func (s *Sampler) draw() int32 {
	left, chosen := s.random.uniform(), s.kept[0]
	for _, c := range s.kept {
		if c.weight == 0 {
			continue
		}
		chosen = c
		left -= c.weight
		if left < 0 {
			break
		}
	}
	return chosen.id
}

// Accept notes that the token of the last Draw is the next of the answer.
func (s *Sampler) Accept(token int32) {
	s.answered[token]++
	s.learn(token)
}

// Force makes a token the next of the answer without a draw.
func (s *Sampler) Force(token int32) {
	s.answered[token]++
	s.kept = append(s.kept[:0], candidate{id: token, weight: 1})
}

// Probability returns the chance that a token had in the last Draw.
func (s *Sampler) Probability(token int32) float64 {
	if at, found := find(s.kept, token); found {
		return s.kept[at].weight
	}
	return 0
}

// Candidates returns at most count of the tokens that the last Draw could give, the likeliest first.
func (s *Sampler) Candidates(count int) []int32 {
	var tokens []int32
	for _, c := range s.likeliest(count) {
		if c.weight > 0 {
			tokens = append(tokens, c.id)
		}
	}
	return tokens
}

// Likeliest returns the best count tokens in order, and what to take off a logit to get its log probability.
func Likeliest(logits []float32, count int) (tokens []int32, logTotal float64) {
	highest, total := float64(slices.Max(logits)), 0.0
	for id, logit := range logits {
		total += exp(float64(logit) - highest)
		place := len(tokens)
		for place > 0 && logit > logits[tokens[place-1]] {
			place--
		}
		if place < count {
			tokens = slices.Insert(tokens, place, int32(id))[:min(count, len(tokens)+1)]
		}
	}
	return tokens, highest + math.Log(total)
}
