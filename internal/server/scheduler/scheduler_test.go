package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

// rig is a scheduler on a fake. It runs in a synctest bubble, where time is exact and a deadlock is a failure.
type rig struct {
	*Scheduler
	*ledger
}

func newRig(o Options, paged bool) rig {
	l := &ledger{options: &o, paged: paged}
	o.Engine, o.Turn, o.Log = fake{l, 0}, &sync.Mutex{}, slog.New(slog.DiscardHandler)
	return rig{New(o), l}
}

// order is a task as a test describes it.
type order struct {
	Prompt []int32
	Tokens int
	Salt   uint64
	Scored bool
	// Delay is the time of each Next, and makes the task Slow. CancelAfter, if not 0, is the client's patience.
	Delay, CancelAfter time.Duration
}

// outcome is all that a task was told.
type outcome struct {
	order
	cancel       func()
	scores, rows [][]float32
	times        []time.Time
	progress     []int
	usage        Usage
	err          error
	ends         int
	done         chan struct{}
}

func (r rig) submit(orders ...order) (outcomes []*outcome) {
	var tasks []Task
	for _, o := range orders {
		out := &outcome{order: o, done: make(chan struct{})}
		outcomes, tasks = append(outcomes, out), append(tasks, r.task(out))
	}
	r.Submit(tasks...)
	return outcomes
}

func (r rig) task(out *outcome) Task {
	ctx, cancel := context.WithCancel(context.Background())
	out.cancel = cancel
	if out.CancelAfter > 0 {
		time.AfterFunc(out.CancelAfter, cancel)
	}
	variant := &Variant{Engine: fake{r.ledger, out.Salt}}
	t := Task{Context: ctx, Prompt: out.Prompt, Slow: out.Delay > 0, Variant: variant}
	t.Progress = func(_ Usage, done int) { out.progress = append(out.progress, done) }
	t.Next = func(logits []float32, history []int32) (int32, bool, error) {
		time.Sleep(out.Delay)
		r.require(len(history) == len(out.Prompt)+len(out.rows), "the history has %d tokens", len(history))
		out.rows, out.times = append(out.rows, slices.Clone(logits)), append(out.times, time.Now())
		return int32(logits[0]), len(out.rows) < out.Tokens, nil
	}
	t.End = func(u Usage, err error) {
		out.usage, out.err = u, err
		out.ends++
		close(out.done)
	}
	if out.Scored {
		out.scores = make([][]float32, len(out.Prompt)-1)
		t.Score = func(position int, logits []float32) {
			r.require(out.scores[position-1] == nil && out.rows == nil, "position %d is scored late", position)
			out.scores[position-1] = slices.Clone(logits)
		}
	}
	return t
}

func await(outcomes ...*outcome) {
	for _, out := range outcomes {
		<-out.done
	}
}

// problem compares an outcome with what the task would get alone, from no cache.
func (out *outcome) problem(limit int, excuses ...error) string {
	tokens := slices.Clone(out.Prompt)
	for _, row := range out.rows {
		if !slices.Equal(row, plainRows(out.Salt, tokens)[len(tokens)-1]) {
			return "a row of the answer differs"
		}
		tokens = append(tokens, int32(row[0]))
	}
	scores := plainRows(out.Salt, out.Prompt)[:len(out.Prompt)-1]
	switch {
	case out.ends != 1:
		return "it did not end once"
	case out.Scored && out.rows != nil && !slices.EqualFunc(out.scores, scores, slices.Equal):
		return "the scores differ"
	case out.err != nil && !slices.ContainsFunc(excuses, func(e error) bool { return errors.Is(out.err, e) }):
		return out.err.Error()
	case out.err == nil && len(out.rows) != max(1, min(out.Tokens, limit-len(out.Prompt))):
		return "the answer has the wrong length"
	case out.err == nil && out.progress[len(out.progress)-1] != len(out.Prompt):
		return "its progress stops short"
	case out.usage.Memory+out.usage.Disk >= len(out.Prompt) || out.usage.Accepted > out.usage.Drafted:
		return "its usage is wrong"
	}
	return ""
}

// prompt returns tokens that part from those of another branch at the fork.
func prompt(length, fork int, branch int32) []int32 {
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = int32(i % 2)
	}
	if fork < length {
		tokens[fork] = 2 + branch
	}
	return tokens
}

const testContext = 4 * PageTokens

func drawOrder(t *rapid.T) order {
	near := rapid.SampledFrom([]int{1, 2, PageTokens, PageTokens + 1, 2 * PageTokens, fakeShort, testContext})
	length := rapid.OneOf(rapid.IntRange(1, testContext), near)
	branch := rapid.SampledFrom([]int32{0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, poison - 2})
	times := func(name string, milliseconds ...time.Duration) time.Duration {
		return rapid.SampledFrom(milliseconds).Draw(t, name) * time.Millisecond
	}
	return order{
		Prompt: prompt(length.Draw(t, "length"), length.Draw(t, "fork"), branch.Draw(t, "branch")),
		Tokens: rapid.IntRange(1, 100).Draw(t, "tokens"), Salt: rapid.SampledFrom([]uint64{0, 0, 1}).Draw(t, "salt"),
		Scored: rapid.IntRange(0, 3).Draw(t, "scored") == 3,
		Delay:  times("delay", 0, 0, 1, 8, 30), CancelAfter: times("cancel", 0, 0, 0, 3, 40),
	}
}

func drawOptions(t *rapid.T) Options {
	o := Options{
		Concurrent:  rapid.IntRange(1, 5).Draw(t, "slots"),
		BatchTokens: rapid.SampledFrom([]int{7, 64, 500}).Draw(t, "batch"),
		Context:     testContext, Pages: rapid.IntRange(4, 14).Draw(t, "pages"),
		DraftTokens: rapid.IntRange(0, 4).Draw(t, "draft"), MTP: rapid.Bool().Draw(t, "MTP"),
	}
	if rapid.Bool().Draw(t, "drafter") {
		o.NewDrafter = func(context.Context) (Drafter, error) { return fakeDrafter{}, nil }
	}
	return o
}

// Requests come, are cancelled and fail, on pools small enough to evict and preempt, across restarts.
func TestEveryTaskGetsWhatItWouldGetAlone(t *testing.T) {
	folder := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			o, paged := drawOptions(t), rapid.IntRange(0, 4).Draw(t, "recurrent") < 4
			if paged {
				o.Snapshots = rapid.SampledFrom([]int{0, 0, 0, 1, 3, 20}).Draw(t, "snapshots")
			}
			if rapid.IntRange(0, 2).Draw(t, "disk") == 2 {
				dir, _ := os.MkdirTemp(folder, "")
				var err error
				o.Disk, err = kvdisk.Open(dir, 1<<20)
				if err != nil {
					t.Fatal(err)
				}
			}
			for range rapid.IntRange(1, 2).Draw(t, "runs") {
				runOnce(t, o, paged)
			}
		})
	})
}

func runOnce(t *rapid.T, o Options, paged bool) {
	var requests [][]order
	var pauses []time.Duration
	for range rapid.IntRange(1, 6).Draw(t, "requests") {
		orders := rapid.SliceOfN(rapid.Custom(drawOrder), 1, 2).Draw(t, "orders")
		requests = append(requests, slices.Repeat(orders, rapid.IntRange(1, 3).Draw(t, "n")))
		pauses = append(pauses, rapid.SampledFrom([]time.Duration{0, 2, 20, 5000}).Draw(t, "pause")*time.Millisecond)
	}
	abrupt := rapid.IntRange(0, 5).Draw(t, "abrupt") == 5

	r := newRig(o, paged)
	r.beforeEachStep = func() { time.Sleep(time.Millisecond) }
	var outcomes []*outcome
	for i, orders := range requests {
		outcomes = append(outcomes, r.submit(orders...)...)
		time.Sleep(pauses[i])
	}
	var excuses []error
	if abrupt {
		excuses = append(excuses, ErrClosed)
	} else {
		await(outcomes...)
		synctest.Wait()
		status := r.Status()
		r.require(len(status.Running)+status.Waiting+status.PagesInUse == 0, "when idle its status is %+v", status)
	}
	r.Close()
	if slices.ContainsFunc(outcomes, func(out *outcome) bool { return slices.Contains(out.Prompt, poison) }) {
		excuses = append(excuses, errPoison)
	}
	for i, out := range outcomes {
		own := slices.Clip(excuses)
		if out.CancelAfter > 0 {
			own = append(own, context.Canceled)
		}
		if problem := out.problem(o.Context, own...); problem != "" {
			t.Errorf("task %d: %s", i, problem)
		}
	}
	if r.breaches != nil || r.live != 0 {
		t.Errorf("%d sessions are left, and the contract was broken: %q", r.live, r.breaches)
	}
}

// timed runs a test on a rig whose steps take a millisecond.
func timed(t *testing.T, o Options, test func(t *testing.T, r rig)) {
	synctest.Test(t, func(t *testing.T) {
		o.BatchTokens, o.Context = 256, testContext
		r := newRig(o, true)
		defer r.Close()
		r.beforeEachStep = func() { time.Sleep(time.Millisecond) }
		test(t, r)
	})
}

func TestARequestWithManyAnswersMakesRoomForAnother(t *testing.T) {
	for name, o := range map[string]Options{"slots": {Concurrent: 8, Pages: 100}, "pages": {Concurrent: 32, Pages: 9}} {
		timed(t, o, func(t *testing.T, r rig) {
			many := r.submit(slices.Repeat([]order{{Prompt: prompt(3, 0, 0), Tokens: 100}}, 32)...)
			time.Sleep(20 * time.Millisecond)
			began := time.Now()
			one := r.submit(order{Prompt: prompt(130, 0, 1), Tokens: 5})[0]
			await(append(many, one)...)
			if took := one.times[4].Sub(began); took > 7*time.Millisecond {
				t.Errorf("short of %s, five tokens take %v", name, took)
			}
			for _, out := range many {
				if problem := out.problem(testContext); problem != "" {
					t.Errorf("short of %s: %s", name, problem)
				}
			}
		})
	}
}

func TestASlowChoiceHoldsNobodyUp(t *testing.T) {
	timed(t, Options{Concurrent: 16, Pages: 100}, func(t *testing.T, r rig) {
		slow := r.submit(slices.Repeat([]order{{Prompt: prompt(3, 0, 0), Tokens: 3, Delay: time.Second}}, 8)...)
		plain := r.submit(order{Prompt: prompt(3, 0, 1), Tokens: 100})[0]
		quick := r.submit(order{Prompt: prompt(3, 0, 2), Tokens: 100, Delay: time.Microsecond})[0]
		await(append(slow, plain, quick)...)
		for _, out := range []*outcome{plain, quick} {
			if took := out.times[99].Sub(out.times[0]); took > 100*time.Millisecond+2*patience {
				t.Errorf("100 tokens take %v", took)
			}
		}
	})
}

func TestPreparationYieldsToATaskAndGoesOnAfterIt(t *testing.T) {
	const pieces, piece = 20, 10 * time.Millisecond
	var calls atomic.Int64
	prepare := func() (bool, error) {
		time.Sleep(piece)
		return calls.Add(1) < pieces, nil
	}
	timed(t, Options{Concurrent: 1, Pages: 100, Prepare: prepare}, func(t *testing.T, r rig) {
		time.Sleep(5*piece + piece/2)
		began := time.Now()
		out := r.submit(order{Prompt: prompt(3, 0, 0), Tokens: 50})[0]
		await(out)
		if took := out.times[49].Sub(began); took > piece+50*time.Millisecond {
			t.Errorf("50 tokens take %v", took)
		}
		if got := calls.Load(); got != 6 {
			t.Errorf("%d pieces were done by the task's end", got)
		}
		time.Sleep(time.Hour)
		if got := calls.Load(); got != pieces {
			t.Errorf("%d pieces were done in all", got)
		}
	})
}

func TestAnswersToOnePromptComputeItOnce(t *testing.T) {
	timed(t, Options{Concurrent: 8, Pages: 100}, func(t *testing.T, r rig) {
		const length = 3*PageTokens + 1
		await(r.submit(slices.Repeat([]order{{Prompt: prompt(length, 0, 0), Tokens: 1}}, 8)...)...)
		// The second starts in the same step as the first, with what is left of its budget.
		if computed := r.computed.Load(); computed > 2*length+6 {
			t.Errorf("%d tokens were computed", computed)
		}
	})
}
