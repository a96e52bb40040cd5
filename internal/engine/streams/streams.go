// Package streams computes the weights of hyper-connections, and their gradient.
package streams

import (
	"math"

	"github.com/zenlm/zq/internal/model/graph"
)

const count = graph.Streams

type matrix [count * count]float32

// Weights is a graph.StreamWeights with its Vectors.
type Weights struct {
	graph.StreamWeights
	Vectors [][]float32
}

// scaleOf returns the factor on one of a row's logits.
func (w Weights) scaleOf(index int) float32 { return w.Vectors[0][min(index/count, 2)] }

// Apply turns a row of logits into weights.
func (w Weights) Apply(x []float32) {
	w.start(x)
	for i := range count {
		x[i] += w.Epsilon
	}
	if len(x) == count {
		return
	}
	for i := graph.OutputWeightsAt; i < graph.MixingWeightsAt; i++ {
		x[i] *= 2
	}
	w.balance((*matrix)(x[graph.MixingWeightsAt:]), nil)
}

// start leaves the sigmoids of the first two parts, and the softmax of each of the matrix's rows.
func (w Weights) start(x []float32) {
	for i := range x {
		x[i] = x[i]*w.scaleOf(i) + w.Vectors[1][i]
		if i < graph.MixingWeightsAt {
			x[i] = float32(1 / (1 + math.Exp(float64(-x[i]))))
		}
	}
	for first := graph.MixingWeightsAt; first < len(x); first += count {
		row := x[first:][:count]
		largest, total := max(row[0], row[1], row[2], row[3]), float32(0)
		for i, v := range row {
			row[i] = float32(math.Exp(float64(v - largest)))
			total += row[i]
		}
		for i := range row {
			row[i] /= total
		}
	}
}

// line returns where one of the lines of a step begins, and the distance between its values. The steps
// of Sinkhorn's iteration take the columns and the rows in turn, and end with the columns.
func line(step, index int) (first, stride int) {
	if step%2 == 0 {
		return index, count
	}
	return index * count, 1
}

func (w Weights) steps() int { return 2*w.Iterations - 1 }

// balance is Sinkhorn's iteration. divisors, if not nil, gets what each line of each step was divided by.
func (w Weights) balance(m *matrix, divisors []float32) {
	for i := range m {
		m[i] += w.Epsilon
	}
	for turn := range w.steps() * count {
		first, stride := line(turn/count, turn%count)
		total := m[first] + m[first+stride] + m[first+2*stride] + m[first+3*stride] + w.Epsilon
		for i := range count {
			m[first+i*stride] /= total
		}
		if divisors != nil {
			divisors[turn] = total
		}
	}
}

// ScratchSize returns how many floats Gradient needs.
func (w Weights) ScratchSize() int { return graph.AllWeights + w.steps()*count }

// Gradient takes g from a row's weights back to its logits.
func (w Weights) Gradient(g, logits, scratch []float32) {
	y := append(scratch[:0], logits...)
	w.start(y)
	for i, sigmoid := range y[:min(len(y), graph.MixingWeightsAt)] {
		g[i] *= sigmoid * (1 - sigmoid) * float32(1+i/graph.OutputWeightsAt)
	}
	if len(y) > count {
		w.throughMatrix((*matrix)(g[graph.MixingWeightsAt:]), (*matrix)(y[graph.MixingWeightsAt:]), scratch[len(y):])
	}
	for i := range g {
		g[i] *= w.scaleOf(i)
	}
}

// throughMatrix undoes the steps one by one, and then goes through the softmax.
func (w Weights) throughMatrix(g, softmax *matrix, divisors []float32) {
	m := *softmax
	w.balance(&m, divisors)
	for turn := w.steps()*count - 1; turn >= 0; turn-- {
		first, stride := line(turn/count, turn%count)
		mean := weightedSum(g, &m, first, stride)
		for i := first; i < first+count*stride; i += stride {
			g[i] = (g[i] - mean) / divisors[turn]
			m[i] *= divisors[turn]
		}
	}
	for first := 0; first < len(g); first += count {
		mean := weightedSum(g, softmax, first, 1)
		for i := first; i < first+count; i++ {
			g[i] = (g[i] - mean) * softmax[i]
		}
	}
}

func weightedSum(g, weights *matrix, first, stride int) (sum float32) {
	for i := first; i < first+count*stride; i += stride {
		sum += g[i] * weights[i]
	}
	return sum
}
