package scheduler

import (
	"context"
	"slices"
	"time"
)

// patience is how long the next step waits for Slow tasks to choose. One that takes longer joins a later step.
const patience = 5 * time.Millisecond

// choice is what came of a sequence's rows of logits.
type choice struct {
	// tokens is the whole sequence.
	tokens            []int32
	drafted, accepted int
	finished          bool
	err               error
}

// pick samples from each row of logits for as long as the draft turns out right. Each row is what the
// sequence would have had without a draft, so the tokens are too. It changes nothing that the loop reads.
func (q *sequence) pick(logits []float32, limit int) choice {
	size := q.Engine.Vocabulary()
	c := choice{tokens: q.tokens, drafted: len(logits)/size - 1}
	draft := q.next.Tokens[len(q.next.Tokens)-c.drafted:]
	for row := range slices.Chunk(logits, size) {
		token, more, err := q.Next(row, c.tokens)
		c.tokens = append(c.tokens, token)
		c.err = err
		c.finished = err != nil || !more || len(c.tokens) >= limit
		if c.finished || c.accepted == c.drafted || draft[c.accepted] != token {
			break
		}
		c.accepted++
	}
	return c
}

// choose has each stepping sequence pick from its rows, if it has any. The Slow ones only begin to.
func (s *Scheduler) choose(rows [][]float32) {
	for i, q := range s.stepping {
		if q.Slow && len(rows[i]) > 0 {
			q.ownLogits = append(q.ownLogits[:0], rows[i]...)
			result := make(chan choice, 1)
			q.choosing = result
			go func() {
				result <- s.pickSlowly(q)
				s.wakeLoop()
			}()
		}
	}
	choices := make([]choice, len(rows))
	s.engine.Each(len(rows), func(i int) {
		if q := s.stepping[i]; !q.Slow && len(rows[i]) > 0 {
			choices[i] = q.pick(rows[i], s.options.Context)
		}
	})
	for i, q := range s.stepping {
		if len(rows[i]) == 0 {
			s.publish(q, false)
		} else if !q.Slow {
			s.takeChoice(q, choices[i])
		}
	}
}

// pickSlowly runs pick for a Slow task, without taking all the model's processors: a request has one processor at
// most, and the requests that have proved slow share a few.
func (s *Scheduler) pickSlowly(q *sequence) choice {
	cancelled := func() choice {
		return choice{tokens: q.tokens, finished: true, err: context.Cause(q.Context)}
	}
	if !enter(q.Context, q.request.turn) {
		return cancelled()
	}
	defer func() { <-q.request.turn }()
	if q.request.slow.Load() {
		if !enter(q.Context, s.slowLane) {
			return cancelled()
		}
		defer func() { <-s.slowLane }()
	}
	began := time.Now()
	c := q.pick(q.ownLogits, s.options.Context)
	q.request.slow.Store(time.Since(began) > 4*patience)
	return c
}

// enter takes one of some places, unless the context ends first.
func enter(ctx context.Context, places chan<- struct{}) bool {
	select {
	case places <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// awaitSlowChoices keeps the batch together when they are quick, as they nearly always are.
func (s *Scheduler) awaitSlowChoices() {
	var timeout <-chan time.Time
	for _, q := range s.stepping {
		if q.choosing == nil || q.request.slow.Load() {
			continue
		}
		if timeout == nil {
			timeout = time.After(patience)
		}
		select {
		case c := <-q.choosing:
			s.takeChoice(q, c)
		case <-timeout:
			return
		}
	}
}

func (s *Scheduler) takeChoice(q *sequence, c choice) {
	q.choosing, q.tokens, q.finished, q.err = nil, c.tokens, c.finished, c.err
	q.usage.Drafted += c.drafted
	q.usage.Accepted += c.accepted
	q.learn(c.drafted, c.accepted)
	if q.session == nil { // it was preempted while it chose
		return
	}
	if c.drafted > c.accepted {
		q.session.Truncate(len(q.tokens) - 1)
	}
	s.publish(q, false)
}
