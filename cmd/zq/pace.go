package main

import (
	"slices"
	"time"
)

const (
	// steadyTime is how long the estimates of a job's end must have agreed within steadyShare of the time left.
	steadyTime  = 15 * time.Second
	steadyShare = 0.15
	// leastProgress is the share of a job that must have passed.
	leastProgress = 0.005
)

// pace tells the time that is left from the rate so far, once that is steady.
type pace struct {
	began time.Time
	// from is the share that was done when it began, and share the latest.
	from, share float64
	// ends are those of the last steadyTime.
	ends   []guess
	steady bool
}

// guess is an estimate of the whole time, and when it was made. Both count from the beginning.
type guess struct{ made, end time.Duration }

// observe takes in that a share of the work is done.
func (p *pace) observe(now time.Time, share float64) {
	// A leap in no time is work that an earlier run had saved.
	if p.began.IsZero() || share < p.share || share-p.share > 0.05 && now.Sub(p.began) < time.Second {
		*p = pace{began: now, from: share}
	}
	p.share = share
	elapsed := now.Sub(p.began)
	if share <= p.from || len(p.ends) > 0 && elapsed-p.ends[len(p.ends)-1].made < time.Second {
		return
	}
	end := time.Duration(min(float64(elapsed)*(1-p.from)/(share-p.from), 1<<62))
	p.ends = append(p.ends, guess{elapsed, end})
	for len(p.ends) > 3 && elapsed-p.ends[1].made >= steadyTime {
		p.ends = p.ends[1:]
	}
	strays := slices.ContainsFunc(p.ends, func(e guess) bool {
		return (e.end - end).Abs() > time.Duration(steadyShare*float64(end-elapsed))
	})
	enough := len(p.ends) >= 3 && elapsed-p.ends[0].made >= steadyTime && share-p.from >= leastProgress
	p.steady = p.steady || enough && !strays
}

// left returns false until the estimate is steady.
func (p *pace) left() (time.Duration, bool) {
	if !p.steady {
		return 0, false
	}
	last := p.ends[len(p.ends)-1]
	return last.end - last.made, true
}
