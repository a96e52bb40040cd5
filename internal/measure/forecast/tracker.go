package forecast

import "github.com/zenlm/zq/job"

// Tracker tells each event of a job its place among the planned steps.
type Tracker struct {
	plan     job.Estimate
	progress job.Progress
	// at is the current step, or -1. done is how far its last event had come.
	at    int
	done  int64
	share float64
}

// Track follows a job that reports to progress.
func Track(plan job.Estimate, progress job.Progress) *Tracker {
	return &Tracker{plan: plan, progress: progress, at: -1}
}

// For returns the place to report the steps on one file, or with "" those of the job as a whole.
func (t *Tracker) For(of string) job.Progress {
	if t.progress == nil {
		return nil
	}
	return func(e job.Event) {
		if e.Stage != "" {
			t.place(&e, of)
		}
		t.progress(e)
	}
}

// place passes over the steps that a resumed job leaves out. A stage that was not planned counts with the one before.
func (t *Tracker) place(e *job.Event, of string) {
	steps := t.plan.Steps
	isOwn := func(i int) bool { return i >= 0 && steps[i].Stage == e.Stage && steps[i].Of == of }
	if !isOwn(t.at) || e.Done < t.done {
		for i := t.at + 1; i < len(steps); i++ {
			if isOwn(i) {
				t.at = i
				break
			}
		}
	}
	if isOwn(t.at) && t.plan.Seconds > 0 {
		seconds := steps[t.at].Seconds * float64(e.Done) / float64(max(e.Total, 1))
		for _, step := range steps[:t.at] {
			seconds += step.Seconds
		}
		t.done, t.share = e.Done, max(t.share, min(seconds/t.plan.Seconds, 1))
	}
	e.Of, e.Step, e.Steps, e.Share = of, t.at+1, len(steps), t.share
	if t.at < 0 {
		e.Steps = 0
	}
}
