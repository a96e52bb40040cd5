package bench

import (
	"math"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

// Speed is one program's timings of a test.
type Speed struct {
	// Mean and Deviation are in tokens a second, over the repetitions.
	Mean      float64 `json:"avg_ts"`
	Deviation float64 `json:"stddev_ts"`
	// MeanNanoseconds of a prompt is the time to its first token.
	MeanNanoseconds int64   `json:"avg_ns"`
	Nanoseconds     []int64 `json:"samples_ns"`
}

// Interval holds the true ratio with the given confidence.
type Interval struct {
	Low        float64 `json:"low"`
	High       float64 `json:"high"`
	Confidence float64 `json:"confidence"`
}

func speedOf(tokens int, nanoseconds []int64) Speed {
	rates := summarize(len(nanoseconds), func(i int) float64 { return 1e9 * float64(tokens) / float64(nanoseconds[i]) })
	times := summarize(len(nanoseconds), func(i int) float64 { return float64(nanoseconds[i]) })
	return Speed{
		Mean: rates.mean, Deviation: math.Sqrt(rates.variance),
		MeanNanoseconds: int64(times.mean), Nanoseconds: nanoseconds,
	}
}

type summary struct{ count, mean, variance float64 }

// summarize gives one sample a variance of 0, since a report cannot hold NaN.
func summarize(count int, value func(i int) float64) summary {
	values := make([]float64, count)
	for i := range values {
		values[i] = value(i)
	}
	s := summary{count: float64(count)}
	if count > 0 {
		s.mean = stat.Mean(values, nil)
	}
	if count > 1 {
		s.variance = max(0, stat.Variance(values, nil))
	}
	return s
}

// estimate is the logarithm of a ratio of speeds, with Student's uncertainty.
type estimate struct{ mean, standardError, freedom float64 }

// paired compares each of our samples with the peer's next to it in time, so that a
// drift in the machine's speed cancels.
func paired(ours, theirs []int64) estimate {
	s := summarize(len(ours), func(i int) float64 { return math.Log(float64(theirs[i]) / float64(ours[i])) })
	return estimate{s.mean, math.Sqrt(s.variance / s.count), s.count - 1}
}

// unpaired is Welch's comparison of samples from different runs.
func unpaired(ours, theirs []int64) estimate {
	logs := func(samples []int64) summary {
		return summarize(len(samples), func(i int) float64 { return math.Log(float64(samples[i])) })
	}
	a, b := logs(ours), logs(theirs)
	u, v := a.variance/a.count, b.variance/b.count
	e := estimate{b.mean - a.mean, math.Sqrt(u + v), min(a.count, b.count) - 1}
	if e.freedom > 0 && u+v > 0 {
		e.freedom = (u + v) * (u + v) / (u*u/(a.count-1) + v*v/(b.count-1))
	}
	return e
}

// interval returns nil if there are too few samples to tell their noise.
func (e estimate) interval(confidence float64) *Interval {
	if e.freedom <= 0 {
		return nil
	}
	t := distuv.StudentsT{Sigma: 1, Nu: e.freedom}.Quantile((1 + confidence) / 2)
	margin := min(e.standardError*t, 50) // so that the ends are finite
	return &Interval{math.Exp(e.mean - margin), math.Exp(e.mean + margin), confidence}
}
