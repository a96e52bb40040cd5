package scheduler

import (
	"context"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/compute/matmul"
)

// scoredRows is the most positions of prompts that a step scores. Each takes a row of logits.
const scoredRows = 64

// budget is what is left of a step for prompts.
type budget struct{ tokens, rows int }

// plan chooses the next step. A sequence is admitted only when there is time for its
// prompt, so that it finds the pages of those before it.
func (s *Scheduler) plan() {
	clear(s.stepping)
	s.stepping = s.stepping[:0]
	s.share()
	left := budget{s.options.BatchTokens, scoredRows}
	for i := 0; ; i++ {
		// A sequence whose root has changed computes all again.
		for i < len(s.running) && s.running[i].root != s.running[i].Engine.Root(len(s.running[i].tokens)) {
			s.preempt(i)
		}
		if i == len(s.running) && left.tokens > 0 {
			s.admit()
		}
		if i == len(s.running) {
			return
		}
		q := s.running[i]
		if q.loading != nil {
			left.tokens = 0
		}
		if q.busy() {
			continue
		}
		q.next = s.stepOf(q, &left)
		if len(q.next.Tokens) == 0 {
			continue
		}
		if !s.makeRoom(i, len(q.session.Tokens())+len(q.next.Tokens)) {
			return
		}
		s.stepping = append(s.stepping, q)
	}
}

// stepOf returns a sequence's part of the step, which may be empty.
func (s *Scheduler) stepOf(q *sequence, left *budget) Step {
	start := len(q.session.Tokens())
	if start == len(q.tokens)-1 {
		tokens := s.withDraft(q)
		return Step{q.session, tokens, len(tokens)}
	}
	most := min(len(q.tokens), start+left.tokens)
	end, wanted := s.cutForSnapshot(q, start, most), 0
	if end < most { // the next sequence waits, so that it finds this one's snapshot
		left.tokens = end - start
	}
	end = s.cutForImages(q, start, end)
	switch {
	case q.scoring():
		end = min(end, q.unscored+left.rows)
		wanted = max(0, end-q.unscored)
		left.rows -= wanted
	case end == len(q.tokens):
		wanted = 1
	}
	left.tokens = max(0, left.tokens-(end-start))
	return Step{q.session, q.tokens[start:end], wanted}
}

func (s *Scheduler) step() {
	ctx := context.Background()
	if len(s.stepping) == 1 { // it may then stop between two blocks
		ctx = s.stepping[0].Context
	}
	// Neighbours of one variant share the product of its change.
	slices.SortStableFunc(s.stepping, func(a, b *sequence) int { return strings.Compare(a.Label, b.Label) })
	s.options.Turn.Lock()
	rows, err := s.compute(ctx)
	if err == nil {
		s.score(rows)
		s.choose(rows)
	}
	s.options.Turn.Unlock()
	if err == nil {
		s.awaitSlowChoices()
		return
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	for _, q := range s.stepping {
		q.finished, q.err = true, err
	}
}

// compute returns the logits of each stepping sequence.
func (s *Scheduler) compute(ctx context.Context) ([][]float32, error) {
	s.steps = s.steps[:0]
	size := 0
	for _, q := range s.stepping {
		s.steps = append(s.steps, q.next)
		size += q.next.Wanted * q.Engine.Vocabulary()
	}
	defer clear(s.steps)
	s.logits = matmul.Grow(s.logits, size)
	if err := s.engine.Step(ctx, s.steps, s.logits); err != nil {
		return nil, err
	}
	rows, rest := make([][]float32, len(s.stepping)), s.logits
	for i, q := range s.stepping {
		size := q.next.Wanted * q.Engine.Vocabulary()
		rows[i], rest = rest[:size], rest[size:]
		if len(q.tokens) == q.usage.Prompt {
			q.report()
		}
	}
	return rows, nil
}

func (q *sequence) report() {
	if q.Progress != nil {
		q.Progress(q.usage, min(len(q.session.Tokens()), q.usage.Prompt))
	}
}

// score gives away the rows that predict tokens of prompts, and leaves the rest.
func (s *Scheduler) score(rows [][]float32) {
	for i, q := range s.stepping {
		if !q.scoring() {
			continue
		}
		size := q.Engine.Vocabulary()
		count := min(q.next.Wanted, q.usage.Prompt-1-q.unscored)
		s.engine.Each(count, func(row int) { q.Score(q.unscored+row+1, rows[i][row*size:][:size]) })
		q.unscored += count
		rows[i] = rows[i][count*size:]
	}
}
