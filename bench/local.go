package bench

import (
	"context"
	"math/rand/v2"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

// local runs tests in this process, with one model open at a time.
type local struct {
	settings job.Settings
	random   *rand.Rand
	model    *engine.Model // or nil
	path     string

	warm      *Row // the test that the rest is ready for
	steps     []engine.Step
	sequences [][]int32 // for each stream
	logits    []float32
}

func (l *local) open(ctx context.Context, path string, threads int) (err error) {
	if l.model != nil && l.path == path && l.settings.Threads == threads {
		return nil
	}
	l.close()
	l.path, l.settings.Threads = path, threads
	l.model, err = engine.Open(ctx, path, l.settings)
	return err
}

func (l *local) close() {
	if l.model != nil {
		l.model.Close()
		l.model, l.warm, l.steps = nil, nil, nil
		debug.FreeOSMemory()
	}
}

func (l *local) time(ctx context.Context, row *Row) (nanoseconds int64, err error) {
	if l.warm != row {
		if err := l.warmUp(ctx, row); err != nil {
			return 0, err
		}
	}
	start := time.Now()
	if err := l.run(ctx, row, row.Decode); err != nil {
		return 0, err
	}
	nanoseconds = max(1, time.Since(start).Nanoseconds())
	taken := []metrics.Sample{{Name: "/memory/classes/total:bytes"}} // it counts what was given back, so it is a peak
	metrics.Read(taken)
	row.Memory = int64(taken[0].Value.Uint64())
	return nanoseconds, nil
}

// run goes back to the depth, and then takes in the prompt or decodes some tokens.
func (l *local) run(ctx context.Context, row *Row, decode int) error {
	for _, step := range l.steps {
		step.Session.Truncate(row.Depth)
	}
	if row.Prompt > 0 {
		_, err := l.steps[0].Session.Next(ctx, l.sequences[0])
		return err
	}
	for token := range decode {
		for i := range l.steps {
			l.steps[i].Tokens = l.sequences[i][row.Depth+token:][:1]
		}
		if err := l.model.Predict(ctx, l.steps, l.logits); err != nil {
			return err
		}
	}
	return nil
}

// warmUp fills each stream's context up to the depth, and brings buffers to their size.
func (l *local) warmUp(ctx context.Context, row *Row) error {
	if err := l.open(ctx, row.path, row.Threads); err != nil {
		return err
	}
	vocabulary := l.model.Spec.Vocabulary
	for _, step := range l.steps {
		step.Session.Clear()
	}
	l.model.UseCache(row.cache)
	l.warm, l.steps, l.sequences, l.logits = row, nil, nil, matmul.Grow(l.logits, row.Streams*vocabulary)
	debug.FreeOSMemory()
	for range row.Streams {
		session, err := l.model.NewSession(ctx)
		if err != nil {
			return err
		}
		sequence := make([]int32, row.Depth+row.Prompt+row.Decode)
		for i := range sequence {
			sequence[i] = l.random.Int32N(int32(vocabulary))
		}
		if row.Depth > 0 { // a recurrent state must be able to go back there
			if _, err := session.Next(ctx, sequence[:row.Depth]); err != nil {
				return err
			}
			session.Mark()
		}
		if _, err := session.Next(ctx, sequence); err != nil {
			return err
		}
		l.steps, l.sequences = append(l.steps, engine.Step{Session: session, Wanted: 1}), append(l.sequences, sequence)
	}
	if err := l.model.Settle(); err != nil || row.Prompt > 0 {
		return err
	}
	return l.run(ctx, row, 1)
}
