package kld

import (
	"context"
	"math"

	"github.com/zenlm/zq/internal/engine"
)

// live is a model that runs.
type live struct {
	*engine.Model
	states [][]float32 // at the scored positions
	// stepper is for llama.cpp, which gives logits in place of states. They are too large to
	// keep, so each slice is computed when it is asked for.
	stepper func(sample, first int, out []float32) error
}

func (l *live) prepare(ctx context.Context, group []Sample, step func() error) (err error) {
	if l.Engine() == engine.Llama && l.HeadName() != "" {
		return l.prepareSteps(ctx, group, step)
	}
	var chunks [][]int32
	from, width := math.MaxInt, l.Spec.Width
	for _, s := range group {
		chunks, from = append(chunks, s.Tokens), min(from, int(s.Scored[0]))
	}
	if l.HeadName() == "" {
		from = 0
	}
	l.states, err = l.Sweep(ctx, chunks, engine.SweepOptions{From: from, Step: step})
	for i := 0; err == nil && i < len(group); i++ {
		if l.HeadName() == "" {
			l.states[i], err = l.Summary(l.states[i])
			continue
		}
		for row, position := range group[i].Scored {
			copy(l.states[i][row*width:][:width], l.states[i][(int(position)-from)*width:])
		}
		l.states[i] = l.states[i][:len(group[i].Scored)*width]
	}
	return err
}

func (l *live) prepareSteps(ctx context.Context, group []Sample, step func() error) error {
	session, err := l.NewSession(ctx)
	vocabulary := l.Spec.Vocabulary
	l.stepper = func(sample, first int, out []float32) error {
		s := group[sample]
		for scored := s.Scored[first:][:len(out)/vocabulary]; len(scored) > 0; {
			run := 1
			for run < len(scored) && scored[run] == scored[run-1]+1 {
				run++
			}
			unseen := s.Tokens[len(session.Tokens()) : scored[run-1]+1]
			step := engine.Step{Session: session, Tokens: unseen, Wanted: run}
			logits, err := l.Advance(ctx, step)
			if err != nil {
				return err
			}
			out, scored, first = out[copy(out, logits):], scored[run:], first+run
		}
		for layer := 0; first == len(s.Scored) && layer < l.Spec.Layers; layer++ {
			session.Clear()
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	}
	return err
}

func (l *live) logits(sample, first int, out []float32) error {
	if l.stepper != nil {
		return l.stepper(sample, first, out)
	}
	return l.Logits(l.states[sample][first*l.Spec.Width:][:len(out)/l.Spec.Vocabulary*l.Spec.Width], out)
}
