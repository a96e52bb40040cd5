// Package sample picks the next token from logits. It applies a repeat penalty, top-k,
// top-p, min-p and temperature in that order, as llama.cpp does. Equal logits and an
// equal seed give equal tokens on every platform. It imports nothing from this module.
package sample

import (
	"errors"
	"fmt"
	"math"
)

// Options chooses how to sample. The zero value of each field turns its step off, so
// the zero Options is greedy.
type Options struct {
	// Temperature divides the logits that are left; 0 takes the likeliest token.
	Temperature float64
	// TopP keeps the fewest likeliest tokens that hold this share of what TopK left.
	TopP float64
	// MinP keeps the tokens that are at least this fraction as likely as the likeliest.
	MinP float64
	// RepeatPenalty divides a positive logit, and multiplies a negative one, of each
	// token among the last RepeatLastN. 1 is off too.
	RepeatPenalty float64
	// TopK keeps this many of the likeliest tokens.
	TopK int
	// RepeatLastN is how far back RepeatPenalty looks; -1 is the whole history.
	RepeatLastN int
	Seed        uint64
}

// Sampler draws the tokens of one sequence. It is not safe for concurrent use.
type Sampler struct {
	options Options
	random  splitMix
	// Buffers are kept between tokens, so that Next does not allocate.
	penalized     []float32
	kept, scratch []candidate
}

// New checks the options and returns a sampler.
func New(o Options) (*Sampler, error) {
	within := func(x, high float64) bool { return x >= 0 && x <= high } // false for NaN
	switch {
	case !within(o.Temperature, math.MaxFloat64):
		return nil, fmt.Errorf("--temperature is %v: give a finite number above 0, or 0 for the likeliest token", o.Temperature)
	case !within(o.TopP, 1):
		return nil, fmt.Errorf("--top-p is %v: give a number from 0 to 1 (1 turns it off)", o.TopP)
	case !within(o.MinP, 1):
		return nil, fmt.Errorf("--min-p is %v: give a number from 0 to 1 (0 turns it off)", o.MinP)
	case !within(o.RepeatPenalty, math.MaxFloat64):
		return nil, fmt.Errorf("--repeat-penalty is %v: give a finite number above 0 (1 turns it off)", o.RepeatPenalty)
	case o.TopK < 0:
		return nil, fmt.Errorf("--top-k is %d: give a number of tokens (0 turns it off)", o.TopK)
	case o.RepeatLastN < -1:
		return nil, fmt.Errorf("--repeat-last-n is %d: give a number of tokens, or -1 for all", o.RepeatLastN)
	}
	if o.Temperature == 0 {
		o.TopK = 1
	}
	return &Sampler{options: o, random: splitMix(o.Seed)}, nil
}

// Next picks a token. logits is [vocabulary] and is not changed; a logit of -Inf bans
// its token, and NaN or +Inf is an error. history is the sequence so far. Of equal
// logits, the lower id counts as the likelier.
func (s *Sampler) Next(logits []float32, history []int32) (int32, error) {
	logits, err := s.penalize(logits, history)
	if err != nil {
		return 0, err
	}
	if err := s.keepTopK(logits); err != nil {
		return 0, err
	}
	switch len(s.kept) {
	case 0:
		return 0, errors.New("no token has a finite logit: the model's weights or arithmetic are at fault")
	case 1:
		s.random.next() // every token takes one number, whatever was cut
		return s.kept[0].id, nil
	}
	highest := s.kept[0].logit
	for _, c := range s.kept {
		if c.logit > highest {
			highest = c.logit
		}
	}
	s.keepLikely(highest)
	return s.draw(highest), nil
}

func (s *Sampler) penalize(logits []float32, history []int32) ([]float32, error) {
	penalty, reach := s.options.RepeatPenalty, s.options.RepeatLastN
	if reach >= 0 && reach < len(history) {
		history = history[len(history)-reach:]
	}
	if penalty == 0 || penalty == 1 || len(history) == 0 {
		return logits, nil
	}
	s.penalized = append(s.penalized[:0], logits...)
	for _, id := range history {
		if id < 0 || int(id) >= len(logits) {
			return nil, fmt.Errorf("the history has the token %d, outside the vocabulary of %d", id, len(logits))
		}
		// Starting from the original logit penalizes a token once, however often it came.
		switch logit := float64(logits[id]); {
		case math.IsInf(logit, 0):
		case logit > 0:
			s.penalized[id] = float32(min(logit/penalty, math.MaxFloat32))
		default:
			s.penalized[id] = float32(max(logit*penalty, -math.MaxFloat32))
		}
	}
	return s.penalized, nil
}

// keepTopK fills kept with the best k logits above -Inf. It cuts back to k each time
// that about twice as many have gathered, so most tokens cost one comparison.
func (s *Sampler) keepTopK(logits []float32) error {
	k := s.options.TopK
	if k == 0 || k > len(logits) {
		k = len(logits)
	}
	room := min(2*k+32, len(logits))
	if cap(s.kept) < room {
		s.kept, s.scratch = make([]candidate, 0, room), make([]candidate, 0, room)
	}
	s.kept = s.kept[:0]
	bar := float32(math.Inf(-1))
	for id, logit := range logits {
		if logit <= bar {
			continue
		}
		if !(logit <= math.MaxFloat32) {
			return fmt.Errorf("the logit of token %d is %v: the model's weights are damaged or its arithmetic overflowed", id, logit)
		}
		s.kept = append(s.kept, candidate{logit: logit, id: int32(id), weight: 1})
		if len(s.kept) == room && room > k {
			bar = s.keepBest(float64(k)).logit
		}
	}
	if len(s.kept) > k {
		s.keepBest(float64(k))
	}
	return nil
}

// keepLikely applies top-p and min-p. Each keeps a run of the likeliest tokens, so
// min-p, which is cheap, may cut first as long as top-p's total is taken before it.
func (s *Sampler) keepLikely(highest float32) {
	topP := s.options.TopP
	useTopP := topP > 0 && topP < 1
	if !useTopP && s.options.MinP == 0 {
		return
	}
	total, count := 0.0, 0
	for _, c := range s.kept {
		c.weight = exp(float64(c.logit) - float64(highest))
		total += c.weight
		if c.weight >= s.options.MinP {
			s.kept[count] = c
			count++
		}
	}
	s.kept = s.kept[:count]
	if useTopP {
		s.keepBest(float64(topP * total))
	}
}

// draw walks the candidates by id, so that a slight change of the logits, as on
// another processor, seldom changes the token.
func (s *Sampler) draw(highest float32) int32 {
	total := 0.0
	for i, c := range s.kept {
		total += exp((float64(c.logit) - float64(highest)) / s.options.Temperature)
		s.kept[i].weight = total
	}
	target := s.random.uniform() * total // below total, which is at least 1
	chosen := 0
	for s.kept[chosen].weight <= target {
		chosen++
	}
	return s.kept[chosen].id
}
