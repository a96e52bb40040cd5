package bench

import (
	"context"
	"math"
	"slices"
	"time"
)

// The verdicts.
const (
	pass         = "pass"
	inconclusive = "inconclusive"
	fail         = "fail"
)

const (
	plainConfidence = 0.95
	// A gate looks at its interval after every round, and at several tests. Each look is
	// a chance to err, so each is held to a higher standard.
	gateConfidence = 0.99
	// gateRounds is the fewest that a gate decides on: fewer can be close by luck.
	gateRounds = 4
)

// takeRounds runs every test's repetitions, and then more of those that a gate cannot yet decide.
func (r *runner) takeRounds(ctx context.Context) error {
	repetitions := r.Repetitions
	if r.MaxRegression != nil {
		repetitions = max(repetitions, gateRounds)
	}
	steps := int64(len(r.rows) * repetitions)
	r.Progress.Steps("measuring", 0, steps)
	for step := range steps {
		if err := r.round(ctx, &r.rows[int(step)/repetitions]); err != nil {
			return err
		}
		r.Progress.Steps("measuring", step+1, steps)
	}
	if worst(r.rows) != inconclusive {
		return nil
	}
	r.Progress.Notef("the result is unclear, so rounds are added for up to %v", r.TimeLimit)
	for start, next := time.Now(), 0; worst(r.rows) == inconclusive && time.Since(start) < r.TimeLimit; next++ {
		// A few at a time, since a change of test costs a warm-up.
		row := &r.rows[next%len(r.rows)]
		for i := 0; i < gateRounds && row.Verdict == inconclusive && time.Since(start) < r.TimeLimit; i++ {
			if err := r.round(ctx, row); err != nil {
				return err
			}
		}
	}
	return nil
}

// round adds a sample to a row, for each side. The sides take turns at going first.
func (r *runner) round(ctx context.Context, row *Row) error {
	type side struct {
		time  timer
		speed *Speed
	}
	sides := []side{{r.ours, &row.Speed}}
	if r.theirs != nil {
		sides = append(sides, side{r.theirs, row.Peer})
	}
	if len(row.Nanoseconds)%2 == 1 {
		slices.Reverse(sides)
	}
	for _, s := range sides {
		sample, err := s.time(ctx, row)
		if err != nil {
			return err
		}
		*s.speed = speedOf(row.tokens(), append(s.speed.Nanoseconds, sample))
	}
	r.compare(row)
	return nil
}

func (r *runner) compare(row *Row) {
	if row.Peer == nil {
		return
	}
	method, confidence := paired, plainConfidence
	if r.theirs == nil {
		method = unpaired
	}
	if r.MaxRegression != nil {
		confidence = gateConfidence
	}
	e := method(row.Nanoseconds, row.Peer.Nanoseconds)
	row.Ratio, row.Interval = math.Exp(e.mean), e.interval(confidence)
	if r.MaxRegression == nil {
		return
	}
	switch least := 1 - *r.MaxRegression; {
	case row.Interval != nil && row.Interval.Low >= least:
		row.Verdict = pass
	case row.Interval != nil && row.Interval.High < least:
		row.Verdict = fail
	default:
		row.Verdict = inconclusive
	}
}

func worst(rows []Row) string {
	for _, verdict := range []string{fail, inconclusive, pass} {
		if slices.ContainsFunc(rows, func(r Row) bool { return r.Verdict == verdict }) {
			return verdict
		}
	}
	return ""
}
