package schedule

import (
	"context"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/matrix"
)

// plan chooses the next step. A sequence is admitted only when there is time for its
// prompt, so that it finds the pages of those before it.
func (s *Scheduler) plan() {
	clear(s.stepping)
	clear(s.steps)
	s.steps, s.stepping = s.steps[:0], s.stepping[:0]
	budget := s.options.BatchTokens
	for i := 0; i < len(s.running) || budget > 0 && s.admit(); i++ {
		q := s.running[i]
		if q.loading != nil {
			budget = 0
			continue
		}
		if q.finished || q.long != s.model.IsLong(len(q.tokens)) && !s.restart(i) {
			continue
		}
		fresh := q.tokens[len(q.session.Tokens()):]
		step := engine.Step{Session: q.session, Tokens: fresh, Wanted: 1}
		switch {
		case len(fresh) == 1:
			step.Tokens = s.withDraft(q)
			step.Wanted = len(step.Tokens)
		case budget == 0:
			continue
		case len(fresh) > budget:
			step.Tokens, step.Wanted, budget = fresh[:budget], 0, 0
		default:
			budget -= len(fresh)
		}
		if !s.makeRoom(i, len(q.session.Tokens())+len(step.Tokens)) {
			return
		}
		q.next, s.stepping = step, append(s.stepping, q)
	}
}

// restart makes a sequence compute all again, as it must when its rope changes. It reports
// whether that can begin in this step.
func (s *Scheduler) restart(i int) bool {
	for len(s.running) > i {
		s.preempt()
	}
	return s.admit() && s.running[i].loading == nil
}

// makeRoom gives a running sequence pages for some tokens, by sending younger ones back to
// wait. It reports false if that is its own fate.
func (s *Scheduler) makeRoom(i, tokens int) bool {
	for q := s.running[i]; len(q.pages) < pagesFor(tokens); {
		if s.pool.available() > 0 {
			q.add(s.pool.take(nil))
		} else if s.preempt(); len(s.running) == i {
			return false
		}
	}
	return true
}

// preempt sends the youngest sequence back. It will find its pages again, if they last.
func (s *Scheduler) preempt() {
	q := s.running[len(s.running)-1]
	if q.loading != nil {
		s.takeLoaded(q, <-q.loading)
	}
	s.release(q)
	s.running, s.waiting = s.running[:len(s.running)-1], slices.Insert(s.waiting, 0, q)
	s.rouse()
}

func (s *Scheduler) step() {
	ctx := context.Background()
	if len(s.stepping) == 1 { // it may then stop between two blocks
		ctx = s.stepping[0].Context
	}
	s.options.Turn.Lock()
	defer s.options.Turn.Unlock()
	// Neighbours of one variant share the product of its change.
	slices.SortStableFunc(s.stepping, func(a, b *sequence) int { return strings.Compare(a.Label, b.Label) })
	starts := []int{0}
	for i, q := range s.stepping {
		s.steps, starts = append(s.steps, q.next), append(starts, starts[i]+q.next.Wanted*q.Model.Spec.Vocabulary)
	}
	states, err := s.model.Advance(ctx, s.steps...)
	if s.logits = matrix.Grow(s.logits, starts[len(s.steps)]); err == nil {
		err = s.model.LogitsOf(s.steps, states, s.logits)
	}
	if err != nil {
		for _, q := range s.stepping {
			q.finished, q.err = ctx.Err() == nil, err
		}
		return
	}
	s.model.Pool().Run(len(s.steps), func(_, i int) { s.choose(s.stepping[i], s.logits[starts[i]:starts[i+1]]) })
	for _, q := range s.stepping {
		s.publish(q, false)
	}
}

// choose samples from each row of logits for as long as the draft turns out right. Each row
// is what the sequence would have had without a draft, so the tokens are too.
func (s *Scheduler) choose(q *sequence, logits []float32) {
	computed, accepted := q.session.Tokens(), 0
	for row := range slices.Chunk(logits, q.Model.Spec.Vocabulary) {
		token, more, err := q.Next(row, q.tokens)
		if err == nil {
			q.tokens = append(q.tokens, token)
		}
		q.finished, q.err = err != nil || !more || len(q.tokens) >= s.options.Context, err
		if q.finished || len(computed) < len(q.tokens) || computed[len(q.tokens)-1] != token {
			break
		}
		accepted++
	}
	if drafted := len(logits)/q.Model.Spec.Vocabulary - 1; drafted >= 0 {
		q.session.Truncate(len(q.tokens) - 1)
		q.usage.Drafted, q.usage.Accepted = q.usage.Drafted+drafted, q.usage.Accepted+accepted
		q.learn(drafted, accepted)
	}
}
