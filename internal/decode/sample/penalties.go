package sample

import (
	"math"
	"slices"
	"strings"
)

// lastN returns the end of a history, or for -1 all of it.
func lastN(history []int32, count int) []int32 {
	if count < 0 {
		return history
	}
	return history[max(0, len(history)-count):]
}

// change replaces the logit of a token that is still a candidate. The result stays finite, so it stays one.
func (s *Sampler) change(token int32, to func(logit float64) float64) {
	if token < 0 { // a row of an image, which has no logit
		return
	}
	var logit *float32
	if int(token) < len(s.dense) {
		logit = &s.dense[token]
	} else if at, found := find(s.kept, token); found && s.dense == nil {
		logit = &s.kept[at].logit
	}
	if logit != nil && *logit != Banned {
		*logit = float32(max(-math.MaxFloat32, min(to(float64(*logit)), math.MaxFloat32)))
	}
}

// subtract takes an amount off a logit as the temperature so far has left it.
func (s *Sampler) subtract(token int32, amount float64) {
	s.change(token, func(logit float64) float64 { return logit - float64(amount*s.scale) })
}

func (s *Sampler) penalizeCounts(counts map[int32]int) {
	presence, frequency := *s.settings.Presence, *s.settings.Frequency
	if presence == 0 && frequency == 0 {
		return
	}
	for token, count := range counts {
		s.subtract(token, presence+float64(float64(count)*frequency))
	}
}

func (s *Sampler) penalizeRecent(history []int32) {
	penalty := *s.settings.RepeatPenalty
	repeats := penalty != 0 && penalty != 1
	counts := *s.settings.CountRecent && (*s.settings.Presence != 0 || *s.settings.Frequency != 0)
	if !repeats && !counts {
		return
	}
	clear(s.recent)
	for _, token := range lastN(history, *s.settings.RepeatLastN) {
		s.recent[token]++
	}
	if repeats {
		for token := range s.recent {
			s.change(token, func(logit float64) float64 {
				if logit > 0 {
					return logit / penalty
				}
				return logit * penalty
			})
		}
	}
	if counts {
		s.penalizeCounts(s.recent)
	}
}

// breaker is a text that ends a repeat. A token may hold only its first n bytes, and rests[n] is then the
// tokens that must follow.
type breaker struct {
	text  string
	rests [][]int32
}

func (c *Chain) readBreakers() error {
	for _, text := range c.settings.DryBreakers {
		b := breaker{text, make([][]int32, len(text))}
		for taken := 1; taken < len(text); taken++ {
			rest, err := c.words.Encode(text[taken:], false)
			if err != nil {
				return err
			}
			b.rests[taken] = rest
		}
		if text != "" {
			c.breakers = append(c.breakers, b)
		}
	}
	return nil
}

// dryState holds the buffers of DRY.
type dryState struct {
	// rests has, for each token that was seen, the ways to make a breaker that starts with it.
	rests    map[int32][][]int32
	reversed []int32
	matches  []int
	longest  map[int32]int
}

// restsOf returns what may follow a token to make a breaker. A rest is empty if the token holds a whole one.
func (s *Sampler) restsOf(token int32) [][]int32 {
	rests, known := s.dry.rests[token]
	if known {
		return rests
	}
	piece := string(s.words.Piece(token))
	for _, b := range s.breakers {
		if strings.Contains(piece, b.text) {
			rests = append(rests, nil)
			continue
		}
		for taken := 1; taken < len(b.text); taken++ {
			if strings.HasSuffix(piece, b.text[:taken]) {
				rests = append(rests, b.rests[taken])
			}
		}
	}
	s.dry.rests[token] = rests
	return rests
}

// sinceBreaker returns how many tokens follow the last breaker.
func (s *Sampler) sinceBreaker(window []int32) int {
	for at, token := range slices.Backward(window) {
		after, longest := window[at+1:], -1
		for _, rest := range s.restsOf(token) {
			if len(rest) <= len(after) && slices.Equal(rest, after[:len(rest)]) {
				longest = max(longest, len(rest))
			}
		}
		if longest >= 0 {
			return len(after) - longest
		}
	}
	return len(window)
}

// penalizeRepeats is DRY, the "don't repeat yourself" penalty.
func (s *Sampler) penalizeRepeats(history []int32) {
	d, allowed := &s.dry, *s.settings.DryAllowedLength
	if d.rests == nil {
		d.rests, d.longest = map[int32][][]int32{}, map[int32]int{}
	}
	window := lastN(history, *s.settings.DryLastN)
	limit := s.sinceBreaker(window)
	d.reversed = append(d.reversed[:0], window...)
	slices.Reverse(d.reversed)
	d.matches = prefixMatches(d.reversed, d.matches)
	clear(d.longest)
	for back := 1; back < len(window); back++ {
		// The tokens that end so far back equal the last ones, and this token came after them.
		if length, token := min(d.matches[back], limit), d.reversed[back-1]; length >= allowed {
			d.longest[token] = max(d.longest[token], length)
		}
	}
	for token, length := range d.longest {
		isBreaker := slices.ContainsFunc(s.restsOf(token), func(rest []int32) bool { return len(rest) == 0 })
		if !isBreaker {
			s.subtract(token, *s.settings.DryMultiplier*math.Pow(*s.settings.DryBase, float64(length-allowed)))
		}
	}
}

// prefixMatches returns, for each position but the first, how many tokens from there on equal the first ones.
// It is the Z algorithm, which takes linear time.
func prefixMatches(tokens []int32, buffer []int) []int {
	matches := slices.Grow(buffer[:0], len(tokens))[:len(tokens)]
	start, end := 0, 0 // of the match that reaches furthest
	for at := 1; at < len(tokens); at++ {
		length := 0
		if at < end {
			length = min(matches[at-start], end-at)
		}
		for at+length < len(tokens) && tokens[length] == tokens[at+length] {
			length++
		}
		matches[at] = length
		if at+length > end {
			start, end = at, at+length
		}
	}
	return matches
}
