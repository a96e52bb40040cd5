package main

import (
	"testing"
	"time"
)

func TestNoEstimateShowsUntilItIsSteady(t *testing.T) {
	began := time.Unix(1e9, 0)
	follow := func(seconds int, share func(second float64) float64) (time.Duration, bool) {
		var p pace
		for second := range seconds + 1 {
			p.observe(began.Add(time.Duration(second)*time.Second), share(float64(second)))
		}
		return p.left()
	}
	even := func(second float64) float64 { return second / 1000 }
	if left, shown := follow(10, even); shown {
		t.Errorf("after 10 s it shows %v", left)
	}
	if left, shown := follow(100, even); !shown || left.Round(time.Second) != 900*time.Second {
		t.Errorf("after 100 of 1000 s it shows %v: %t", left, shown)
	}
	if left, shown := follow(40, func(second float64) float64 { return second * second * second / 1e6 }); shown {
		t.Errorf("while the rate soars it shows %v", left)
	}
}
