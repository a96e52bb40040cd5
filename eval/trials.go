package eval

import (
	"context"
	"fmt"
	"math"

	"gonum.org/v1/gonum/stat/distuv"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/tasks"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
)

type trials struct {
	tasks         []tasks.Task
	conversations []chat.Request
}

// outcome is what one model did in the trials.
type outcome struct {
	picks    [][]int // for each task
	calls    []string
	findings []tasks.Finding
}

// readTrials comes first, so that a bad file costs no pass.
func (r *evaluation) readTrials() (t trials, err error) {
	t.tasks = make([]tasks.Task, len(r.Tasks))
	for i := 0; err == nil && i < len(r.Tasks); i++ {
		t.tasks[i], err = tasks.ReadTask(r.Tasks[i], r.Items, r.Progress)
	}
	if err == nil && r.ToolCalls != "" {
		options := corpus.ChatOptions{Limit: r.Items, Progress: r.Progress}
		t.conversations, err = corpus.Conversations(corpus.File(r.ToolCalls), options)
	}
	return t, err
}

// attempt runs one model through the trials. The model's weights stay in memory only while it does.
func (r *evaluation) attempt(ctx context.Context, m *engine.Model, t trials, check bool) (o outcome, err error) {
	if len(t.tasks) == 0 && t.conversations == nil && (!check || m.HeadName() == "") {
		return o, nil
	}
	runner, err := tasks.NewRunner(ctx, m, r.Progress)
	if err != nil {
		return o, err
	}
	defer runner.Close()
	o.picks = make([][]int, len(t.tasks))
	for i, task := range t.tasks {
		o.picks[i], err = runner.Pick(ctx, task)
		if err != nil {
			return o, fmt.Errorf("%s: %w", r.Tasks[i], err)
		}
	}
	o.calls, err = runner.Calls(ctx, t.conversations)
	if err != nil {
		return o, fmt.Errorf("%s: %w", r.ToolCalls, err)
	}
	if check {
		o.findings, err = runner.Stops(ctx)
	}
	return o, err
}

func (r *evaluation) try(ctx context.Context, t trials) (err error) {
	var base outcome
	if r.base != nil && len(r.models) > 0 {
		base, err = r.attempt(ctx, r.base, t, false)
		if err != nil {
			return err
		}
	}
	for i, m := range r.models {
		own, err := r.attempt(ctx, m, t, r.Check)
		if err != nil {
			return err
		}
		r.note(r.names[i], own.findings)
		for j, task := range t.tasks {
			result := Task{Model: r.names[i], Task: r.Tasks[j], Items: len(task.Items)}
			right := share(task, func(item int) bool { return own.picks[j][item] == task.Items[item].Gold })
			result.Accuracy = wilson(right, len(task.Items))
			if base.picks != nil {
				result.compare(task, own.picks[j], base.picks[j])
			}
			r.result.Tasks = append(r.result.Tasks, result)
		}
		if t.conversations != nil {
			r.result.Tools = append(r.result.Tools, agreement(r.names[i], own.calls, base.calls))
		}
	}
	return nil
}

func share(task tasks.Task, holds func(item int) bool) float64 {
	count := 0
	for item := range task.Items {
		if holds(item) {
			count++
		}
	}
	return float64(count) / float64(len(task.Items))
}

func (t *Task) compare(task tasks.Task, own, base []int) {
	baseIsRight := func(i int) bool { return base[i] == task.Items[i].Gold }
	t.BaseAccuracy = new(share(task, baseIsRight))
	t.Flips = new(share(task, func(i int) bool { return baseIsRight(i) != (own[i] == task.Items[i].Gold) }))
}

// wilson returns a share with Wilson's 95% interval.
func wilson(share float64, count int) Estimate {
	z := distuv.UnitNormal.Quantile(0.975)
	weight := z * z / float64(count)
	middle := (share + weight/2) / (1 + weight)
	margin := math.Sqrt(share*(1-share)*weight+weight*weight/4) / (1 + weight)
	return Estimate{share, new(max(0, middle-margin)), new(min(1, middle+margin))}
}

func agreement(model string, own, base []string) ToolAgreement {
	a, same := ToolAgreement{Model: model, Turns: len(base)}, 0
	for i, call := range base {
		if call == "" {
			continue
		}
		a.BaseCalls++
		if call == own[i] {
			same++
		}
	}
	if a.BaseCalls > 0 {
		a.Agreement = new(float64(same) / float64(a.BaseCalls))
	}
	return a
}
