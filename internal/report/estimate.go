package report

import (
	"fmt"
	"math"

	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// Estimate reports what a job would take.
func Estimate(e job.Estimate) string {
	var p page
	var rows [][]string
	for i, step := range e.Steps {
		rows = append(rows, []string{
			fmt.Sprint(i + 1), StepName(step.Of, step.Stage), Roughly(step.Seconds), roundSize(step.MemoryBytes),
		})
	}
	p.table("rlrr", []string{"step", "work", "time", "memory"}, rows)
	p.field("download", "%s", roundSize(e.DownloadBytes))
	p.field("output", "%s", roundSize(e.OutputBytes))
	p.field("scratch disk", "%s", roundSize(e.ScratchBytes))
	p.field("peak memory", "%s", roundSize(e.MemoryBytes))
	p.field("time", "about %s on this machine", Roughly(e.Seconds))
	for _, note := range e.Notes {
		p.field("note", "%s", note)
	}
	return p.String()
}

// PlannedFile is one of a release's. Made says that an earlier run has left it.
type PlannedFile struct {
	Path string
	Plan quantize.Plan
	Made bool
}

// PlannedFiles lists what a release would write.
func PlannedFiles(files []PlannedFile) string {
	var p page
	var rows [][]string
	for _, f := range files {
		var remark string
		if f.Made {
			remark = "made already"
		} else if !f.Plan.Exact {
			remark = "at most"
		}
		rows = append(rows, []string{
			f.Path, f.Plan.Type, f.Plan.Method, f.Plan.Mix, roundSize(f.Plan.MaxBytes), remark,
		})
	}
	p.table("llllrl", []string{"file", "type", "method", "mix", "size", ""}, rows)
	return p.String()
}

func roundSize(bytes int64) string {
	if bytes < 1e9 {
		return fmt.Sprintf("%.0f MB", math.Ceil(float64(bytes)/1e6))
	}
	return fmt.Sprintf("%.2f GB", float64(bytes)/1e9)
}

// StepName puts the file that a stage works on, if there is one, before it.
func StepName(of, stage string) string {
	if of == "" {
		return stage
	}
	return of + ": " + stage
}

// Roughly writes a time with no more digits than an estimate has.
func Roughly(seconds float64) string {
	const minute, hour, day = 60, 3600, 86400
	switch {
	case seconds < 1.5*minute:
		return fmt.Sprintf("%.0f s", max(seconds, 1))
	case seconds < 1.5*hour:
		return fmt.Sprintf("%.0f min", seconds/minute)
	case seconds < 2*day:
		return fmt.Sprintf("%.1f h", seconds/hour)
	}
	return fmt.Sprintf("%.1f days", seconds/day)
}
