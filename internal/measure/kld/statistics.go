package kld

import (
	"maps"
	"math"
	"slices"

	"gonum.org/v1/gonum/stat/distuv"
)

// Mean is a running mean of chunks' means, each weighted by its tokens. Tokens of one chunk
// are not independent, so errors are estimated from the spread between chunks.
// It keeps sums, where gonum would need every value, so that memory does not grow with the text.
type Mean struct {
	Value  float64
	count  int
	weight float64
	// Sums of the squared weights: alone, and times the first two powers of a value less Value.
	squares [3]float64
}

func (m *Mean) add(v float64) { m.addWeighted(v, 1) }

func (m *Mean) addWeighted(v, weight float64) {
	m.count, m.weight = m.count+1, m.weight+weight
	step, s := (v-m.Value)*weight/m.weight, m.squares
	m.Value += step
	own, square := v-m.Value, weight*weight
	m.squares = [3]float64{
		s[0] + square,
		s[1] - step*s[0] + square*own,
		s[2] - 2*step*s[1] + step*step*s[0] + square*own*own,
	}
}

// StandardError returns the error of Value, or nil when one chunk cannot tell it.
func (m Mean) StandardError() *float64 {
	if m.count < 2 {
		return nil
	}
	return new(math.Sqrt(max(m.squares[2], 0)*float64(m.count)/float64(m.count-1)) / m.weight)
}

// Margin returns half of Student's 95% interval, or nil as StandardError does.
func (m Mean) Margin() *float64 {
	if m.count < 2 {
		return nil
	}
	return new(*m.StandardError() * distuv.StudentsT{Sigma: 1, Nu: float64(m.count - 1)}.Quantile(0.975))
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
		rank -= h[bin]
		if rank <= 0 {
			return float64(math.Float32frombits(bin << droppedBits))
		}
	}
	return 0
}
