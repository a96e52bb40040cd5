package score

import (
	"maps"
	"math"
	"slices"
)

// Mean is a running mean over chunks (Welford's method). Tokens of one chunk are
// not independent, so errors are estimated from the spread between chunks.
type Mean struct {
	Value   float64
	count   int
	squares float64
}

func (m *Mean) add(v float64) {
	m.count++
	step := v - m.Value
	m.Value += step / float64(m.count)
	m.squares += step * (v - m.Value)
}

// StandardError returns the error of Value, or nil when one chunk cannot tell it.
func (m Mean) StandardError() *float64 {
	if m.count < 2 {
		return nil
	}
	return new(math.Sqrt(m.squares / float64(m.count-1) / float64(m.count)))
}

// histogram counts values that are not negative by their leading bits, so its
// size is bounded and its quantiles are right to a part in a thousand.
type histogram map[uint32]int

const droppedBits = 13

func (h histogram) add(v float64) { h[math.Float32bits(float32(v))>>droppedBits]++ }

// quantile returns the least value with the given share of total at or below it.
func (h histogram) quantile(share float64, total int) float64 {
	rank := int(math.Ceil(share * float64(total)))
	for _, bin := range slices.Sorted(maps.Keys(h)) {
		if rank -= h[bin]; rank <= 0 {
			return float64(math.Float32frombits(bin << droppedBits))
		}
	}
	return 0
}
