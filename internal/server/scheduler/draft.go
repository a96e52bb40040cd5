package scheduler

import (
	"slices"

	"github.com/zenlm/zq/internal/model/softtoken"
)

const (
	// With more sequences than this, a step has no idle arithmetic for drafts to use.
	draftingSequences = 4
	// lookupTokens must repeat before what followed them is taken for a guess.
	lookupTokens = 3
	longestRest  = 16
)

// speculation is one sequence's state in speculative decoding.
type speculation struct {
	drafter Drafter
	// After a draft that failed it rests for some steps, and longer each time.
	rest, nextRest int
}

func (p *speculation) learn(drafted, accepted int) {
	switch {
	case accepted > 0:
		p.nextRest = 0
	case drafted > 0:
		p.rest, p.nextRest = p.nextRest, min(2*p.nextRest+1, longestRest)
	}
}

// withDraft returns a sequence's last token, and a guess at the next ones.
func (s *Scheduler) withDraft(q *sequence) []int32 {
	last := q.tokens[len(q.tokens)-1:]
	count := min(s.options.DraftTokens, s.options.Context-len(q.tokens)-1)
	if s.snapshots != nil { // the step ends with its page, so that a snapshot can follow that
		count = min(count, pagesFor(len(q.tokens))*PageTokens-len(q.tokens))
	}
	if q.rest > 0 {
		q.rest--
		return last
	}
	if count <= 0 || len(s.running) > draftingSequences || q.Engine.Root(len(q.tokens)+count) != q.root {
		return last
	}
	if s.options.MTP {
		s.options.Turn.Lock()
		defer s.options.Turn.Unlock()
		tokens, _ := q.session.Guess(slices.Clone(last), count) // after a failure there are merely fewer
		return tokens
	}
	if s.options.NewDrafter == nil {
		return slices.Concat(last, lookUp(q.tokens, count))
	}
	return slices.Concat(last, s.draft(q, count))
}

// lookUp returns what followed the latest earlier occurrence of the last tokens.
func lookUp(tokens []int32, count int) []int32 {
	for end := len(tokens) - 1; end >= lookupTokens; end-- {
		if slices.Equal(tokens[end-lookupTokens:end], tokens[len(tokens)-lookupTokens:]) {
			guess := tokens[end:min(len(tokens), end+count)]
			if softtoken.Among(guess) {
				return nil
			}
			return guess
		}
	}
	return nil
}

// draft returns the draft model's likeliest tokens. If that fails there are merely fewer.
func (s *Scheduler) draft(q *sequence, count int) []int32 {
	s.options.Turn.Lock()
	defer s.options.Turn.Unlock()
	if q.drafter == nil {
		drafter, err := s.options.NewDrafter(q.Context)
		if err != nil {
			return nil
		}
		q.drafter = drafter
	}
	tokens := slices.Clip(q.tokens)
	if len(q.images) > 0 { // the draft model guesses from the text alone
		tokens = slices.DeleteFunc(slices.Clone(tokens), softtoken.Is)
	}
	known := len(tokens)
	for range count {
		logits, err := q.drafter.Next(q.Context, tokens)
		if err != nil {
			break
		}
		logits = logits[:min(len(logits), q.Engine.Vocabulary())]
		tokens = append(tokens, int32(max(0, slices.Index(logits, slices.Max(logits)))))
	}
	return tokens[known:]
}
