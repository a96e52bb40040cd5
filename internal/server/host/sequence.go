package host

import (
	"context"
	"errors"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/server/scheduler"
)

// sequence joins one answer of the decoder to the scheduler, and keeps its times.
type sequence struct {
	*decode.Sequence
	plan   *decode.Plan
	stream *Stream
	index  int

	usage decode.Usage
	// started is when the scheduler took it up, and first and last are the times of those tokens.
	started, first, last time.Time
}

// task returns the scheduler's side of one of a plan's answers.
func (s *Stream) task(ctx context.Context, m *loaded, p *decode.Plan, index int) scheduler.Task {
	q := &sequence{Sequence: p.Start(index), plan: p, stream: s, index: index}
	t := scheduler.Task{
		Context: ctx, Variant: m.variant, Prompt: q.Prompt, Slow: p.Slow(), Progress: q.progress, End: q.end,
		Next: func(logits []float32, history []int32) (int32, bool, error) { return q.next(ctx, logits, history) },
	}
	if q.Scores() {
		t.Score = q.Score
	}
	return t
}

func (q *sequence) send(events ...decode.Event) { q.stream.push(q.index, q.usage, events...) }

func (q *sequence) progress(u scheduler.Usage, done int) {
	if q.started.IsZero() {
		q.started = time.Now()
	}
	q.usage.Prompt, q.usage.Cached = u.Prompt, u.Memory+u.Disk
	if q.plan.ReportProgress {
		progress := &decode.Progress{Total: u.Prompt, Cached: q.usage.Cached, Done: done, Time: time.Since(q.started)}
		q.send(decode.Event{Choice: q.index, Progress: progress})
	}
}

func (q *sequence) next(ctx context.Context, logits []float32, history []int32) (int32, bool, error) {
	token, events, more, err := q.Next(ctx, logits, history)
	if err != nil {
		return 0, false, faultOf(err)
	}
	metrics, now := q.stream.host.Metrics, time.Now()
	if q.first.IsZero() {
		q.first = now
		q.usage.FirstToken, q.usage.PromptTime = now.Sub(q.stream.began), now.Sub(q.started)
	}
	switch q.Usage().Output {
	case 0:
	case 1:
		metrics.firstToken.Observe(q.usage.FirstToken.Seconds())
	default:
		metrics.betweenTokens.Observe(now.Sub(q.last).Seconds())
	}
	q.last, q.usage.OutputTime = now, now.Sub(q.first)
	q.usage.Output, q.usage.Reasoning = q.Usage().Output, q.Usage().Reasoning
	q.send(events...)
	return token, more, nil
}

func (q *sequence) end(u scheduler.Usage, err error) {
	q.usage.Prompt, q.usage.Cached = u.Prompt, u.Memory+u.Disk
	q.usage.Drafted, q.usage.Accepted, q.usage.Total = u.Drafted, u.Accepted, time.Since(q.stream.began)
	if errors.Is(err, picture.ErrUndecodable) {
		err = Invalid("messages", "%v", err)
	}
	var events []decode.Event
	if err == nil {
		events = q.End()
		events[len(events)-1].Usage = new(q.usage)
	}
	q.stream.host.Metrics.count(u, q.usage.Output)
	q.send(events...)
	q.stream.end(err)
}
