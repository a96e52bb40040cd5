package main

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/job"
)

// logInterval is the least time between two progress lines in a log.
const logInterval = 10 * time.Second

// display shows progress: a bar on a terminal, and plain lines elsewhere.
type display struct {
	out   io.Writer
	quiet bool
	draws bool // bars, not lines

	noted map[string]bool // each model of a job would say where it runs
	// stage is the label of the current one, and whole says that it is a step of a planned job.
	stage string
	whole bool
	// complete says that its bar has been drawn to the end.
	complete bool
	shown    time.Time
	pace     pace
	// label and ending are what the bar's own goroutine draws beside it.
	label, ending atomic.Value
	bars          *mpb.Progress // nil unless a bar is showing
	bar           *mpb.Bar
}

func (p process) newDisplay(quiet bool) *display {
	d := &display{out: p.stderr, quiet: quiet, noted: map[string]bool{}}
	if file, ok := p.stderr.(*os.File); ok && p.getenv("TERM") != "dumb" {
		// The terminal of a CI job may have no size, and then a bar would show nothing.
		width, height, err := term.GetSize(int(file.Fd()))
		d.draws = err == nil && width > 0 && height > 0
	}
	return d
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func (d *display) show(e job.Event) {
	switch {
	case e.Warning:
		d.line("warning: " + e.Message)
	case d.quiet:
	case d.noted[e.Message]:
	case e.Message != "":
		d.noted[e.Message] = true
		d.line(e.Message)
	case e.Total > 0:
		d.step(e)
	}
}

func (d *display) line(text string) {
	out := d.out
	if d.bars != nil {
		out = d.bars // it prints above the bar
	}
	_, _ = fmt.Fprintln(out, report.Printable(text)) // progress is not worth failing for
}

// step shows one bar for all the steps of a planned job, and otherwise one for each stage.
func (d *display) step(e job.Event) {
	label, share, whole := report.StepName(e.Of, e.Stage), float64(e.Done)/float64(e.Total), e.Steps > 0
	if whole {
		label, share = fmt.Sprintf("step %d of %d: %s", e.Step, e.Steps, label), e.Share
	}
	now := time.Now()
	if label != d.stage {
		if !whole || !d.whole {
			d.finish()
		}
		d.stage, d.whole, d.shown = label, whole, now
		d.label.Store(report.Printable(label) + " ")
		if !d.draws {
			d.line(label)
		}
	}
	d.pace.observe(now, share)
	ending := fmt.Sprintf("%d%%", int(100*share))
	if whole && !d.draws {
		ending = fmt.Sprintf("%d%%, and %s of the job", 100*e.Done/e.Total, ending)
	}
	if left, steady := d.pace.left(); steady && share < 1 {
		ending += ", about " + report.Roughly(left.Seconds()) + " left"
	}
	if d.draws {
		d.draw(share, ending)
	} else if e.Done < e.Total && now.Sub(d.shown) >= logInterval {
		d.shown = now
		d.line(label + ": " + ending)
	}
}

func (d *display) draw(share float64, ending string) {
	const parts = 1000
	d.ending.Store(" " + ending)
	if d.bars == nil && !d.complete {
		text := func(value *atomic.Value) decor.Decorator {
			return decor.Any(func(decor.Statistics) string { return value.Load().(string) })
		}
		d.bars = mpb.New(mpb.WithOutput(d.out), mpb.WithWidth(80))
		d.bar = d.bars.AddBar(parts, mpb.PrependDecorators(text(&d.label)), mpb.AppendDecorators(text(&d.ending)))
	}
	if d.bar != nil {
		d.bar.SetCurrent(int64(share * parts))
	}
	d.complete = share >= 1
	if d.complete {
		d.removeBar()
	}
}

func (d *display) removeBar() {
	if d.bars != nil {
		_, _ = io.WriteString(d.out, "\r") // an echoed ^C would shift the last drawing
		d.bar.Abort(false)                 // does nothing to a complete bar
		d.bars.Wait()
		d.bars, d.bar = nil, nil
	}
}

// finish ends the current stage, so that other output can follow.
func (d *display) finish() {
	d.removeBar()
	d.stage, d.whole, d.complete, d.pace = "", false, false, pace{}
}
