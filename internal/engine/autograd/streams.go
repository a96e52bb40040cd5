package autograd

import (
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/streams"
	"github.com/zenlm/zq/internal/model/graph"
)

func (t *Tape) rowOf(n *graph.Node, row int) []float32 { return t.Value(n)[row*n.Width:][:n.Width] }

func (t *Tape) throughStreamWeights(n *graph.Node, op graph.StreamWeights) {
	w := streams.Weights{StreamWeights: op, Vectors: t.pass.Weights.Of(n).Vectors}
	t.inPlace(n, func(thread int, g []float32, token int) {
		w.Gradient(g, t.rowOf(n.Inputs[0], token), t.Scratch(thread, w.ScratchSize()))
	})
}

func (t *Tape) throughCollapse(n *graph.Node) {
	all, weights, atOutput := n.Inputs[0], n.Inputs[1], t.take(n)
	atAll, atWeights := t.soFar(all), t.soFar(weights)
	t.eachRow(atOutput, n.Width, func(thread int, g []float32, token int) {
		for i, weight := range t.rowOf(weights, token)[:graph.Streams] {
			at, scaled := token*all.Width+i*n.Width, t.Scratch(thread, n.Width)
			simd.Affine(scaled, g, 0, weight)
			simd.Add(atAll[at:][:n.Width], scaled)
			atWeights[token*weights.Width+i] += simd.Dot(g, t.Value(all)[at:])
		}
	})
	t.release(atOutput)
}

func (t *Tape) throughExpand(n *graph.Node) {
	before, output, weights, atAfter := n.Inputs[0], n.Inputs[1], n.Inputs[2], t.take(n)
	atBefore, atOutput, atWeights, width := t.soFar(before), t.soFar(output), t.soFar(weights), output.Width
	t.eachRow(atAfter, n.Width, func(thread int, g []float32, token int) {
		w, atW, scratch := t.rowOf(weights, token), atWeights[token*weights.Width:], t.Scratch(thread, width)
		// back takes g to one of the vectors that went into each stream, under the weights from first on.
		back := func(x, atX []float32, first int) {
			cpu.AddStreams(atX[:width], g, w[first:], 1, scratch)
			for i := range graph.Streams {
				atW[first+i] += simd.Dot(x[:width], g[i*width:])
			}
		}
		back(t.rowOf(output, token), atOutput[token*width:], graph.OutputWeightsAt)
		for i := range graph.Streams {
			at := token*n.Width + i*width
			back(t.Value(before)[at:], atBefore[at:], graph.MixingWeightsAt+i*graph.Streams)
		}
	})
	t.release(atAfter)
}
