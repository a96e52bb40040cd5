package engine

import (
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// experts is the networks among which a router shares out the tokens.
type experts struct {
	router            *linear
	bias              []float32
	cardBias          gpu.Memory
	gates, ups, downs []*linear
}

// router is loaded exactly, since a small error can send a token elsewhere.
func (l *loader) router(name string) *linear {
	l.exact = true
	defer func() { l.exact = false }()
	return l.linear(name)
}

// runExperts leaves each pair's output in the routing.
func (m *Model) runExperts(w *layer, hidden []float32, observe Observer) {
	r := &m.buffers.routing
	m.route(w, hidden)
	m.show(observe, w, ExpertsIn, hidden)
	m.activateExperts(w, hidden)
	m.show(observe, w, ExpertsOut, r.activations)
	m.multiplyPairs(w.experts.downs, forwards, r.activations, &r.outputs, false)
}

func (m *Model) activateExperts(w *layer, hidden []float32) {
	b, r := &m.buffers, &m.buffers.routing
	m.batchTokens(w.experts.gates, hidden, &r.activations)
	for expert := range b.batches {
		b.batches[expert].Factor, b.batches[expert].Activation = w.experts.ups[expert].matrix, nonlinearities[m.Spec.Activation]
	}
	m.runBatches(w.feedForwardNorm)
}

// batchTokens adds a batch for each expert, from its tokens' rows of x to its pairs' of *out.
func (m *Model) batchTokens(maps []*linear, x []float32, out *[]float32) {
	b, r, rows := &m.buffers, &m.buffers.routing, maps[0].matrix.Rows
	*out = matrix.Grow(*out, len(r.tokens)*rows)
	for expert, l := range maps {
		first, end := r.starts[expert], r.starts[expert+1]
		b.batches = append(b.batches, matrix.Batch{
			Product: matrix.Product{Matrix: l.matrix, Out: (*out)[first*rows:]},
			Tokens:  end - first, X: x, XStride: l.matrix.Columns, Picks: r.tokens[first:end],
		})
	}
}

// multiplyPairs takes each pair's row of x through its expert's map, into *out or onto it.
func (m *Model) multiplyPairs(maps []*linear, way direction, x []float32, out *[]float32, add bool) {
	b, r, rows, columns := &m.buffers, &m.buffers.routing, way(maps[0]).Rows, way(maps[0]).Columns
	*out = matrix.Grow(*out, len(r.tokens)*rows)
	for expert, l := range maps {
		first, end := r.starts[expert], r.starts[expert+1]
		b.batches = append(b.batches, matrix.Batch{
			Product: matrix.Product{Matrix: way(l), Out: (*out)[first*rows:], Add: add},
			Tokens:  end - first, X: x[first*columns:], XStride: columns,
		})
	}
	m.runBatches(nil)
}

// addExperts adds to each token of out its experts' weighted outputs, which it changes.
func (m *Model) addExperts(out []float32) {
	r := &m.buffers.routing
	r.sum = out
	m.pool.Do(len(r.chosen)/r.Used, (*combining)(r))
}

type combining routing

func (r *combining) Task(_, token int) {
	width := len(r.outputs) / len(r.pairs)
	for i := token * r.Used; i < (token+1)*r.Used; i++ {
		output := r.outputs[int(r.pairs[i])*width:][:width]
		simd.Affine(output, output, 0, r.weights[i])
		simd.Add(r.sum[token*width:][:width], output)
	}
}
