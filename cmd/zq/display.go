package main

import (
	"fmt"
	"io"
	"os"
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

	noted          map[string]bool // each model of a job would say where it runs
	stage          string
	started, shown time.Time
	doneAtStart    int64
	bars           *mpb.Progress // nil unless a bar is showing
	bar            *mpb.Bar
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

func (d *display) step(e job.Event) {
	if e.Stage != d.stage {
		d.finish()
		d.stage, d.started, d.shown, d.doneAtStart = e.Stage, time.Now(), time.Now(), e.Done
		if d.draws {
			d.bars = mpb.New(mpb.WithOutput(d.out), mpb.WithWidth(80))
			d.bar = d.bars.AddBar(e.Total, mpb.PrependDecorators(decor.Name(report.Printable(e.Stage)+" ")),
				mpb.AppendDecorators(decor.Percentage(decor.WCSyncSpaceR),
					decor.OnComplete(decor.AverageETA(decor.ET_STYLE_GO), "done")))
		} else {
			d.line(e.Stage)
		}
	}
	if d.bar != nil {
		d.bar.SetCurrent(e.Done)
	} else if e.Done > d.doneAtStart && e.Done < e.Total && time.Since(d.shown) >= logInterval {
		d.shown = time.Now()
		left := time.Duration(float64(time.Since(d.started)) * float64(e.Total-e.Done) / float64(e.Done-d.doneAtStart))
		d.line(fmt.Sprintf("%s: %d%%, about %s left", e.Stage, 100*e.Done/e.Total, left.Round(time.Second)))
	}
	if e.Done >= e.Total {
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
	d.stage = ""
}
