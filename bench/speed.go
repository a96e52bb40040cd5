package bench

import "math"

// Speed is one program's timings of a test.
type Speed struct {
	// Mean and Deviation are in tokens a second, over the repetitions.
	Mean        float64 `json:"avg_ts"`
	Deviation   float64 `json:"stddev_ts"`
	Nanoseconds []int64 `json:"samples_ns"`
}

func speedOf(tokens int, nanoseconds []int64) Speed {
	s, count := Speed{Nanoseconds: nanoseconds}, float64(len(nanoseconds))
	rate := func(sample int64) float64 { return 1e9 * float64(tokens) / float64(sample) }
	for _, sample := range nanoseconds {
		s.Mean += rate(sample) / count
	}
	var squares float64
	for _, sample := range nanoseconds {
		squares += (rate(sample) - s.Mean) * (rate(sample) - s.Mean)
	}
	s.Deviation = math.Sqrt(squares / max(1, count-1))
	return s
}

// ratio pairs each of our samples with the peer's next to it in time, so that a
// drift in the machine's speed cancels.
func ratio(ours, theirs []int64) float64 {
	var logs float64
	for i := range ours {
		logs += math.Log(float64(theirs[i]) / float64(ours[i]))
	}
	return math.Exp(logs / float64(len(ours)))
}
