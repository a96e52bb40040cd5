package cpu

import (
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/streams"
	"github.com/zenlm/zq/internal/model/graph"
)

type weighStreams struct{ node *graph.Node }

func (k weighStreams) String() string { return lower.Describe("weigh streams", k.node.Inputs...) }

func (k weighStreams) row(_ *Runner, x []float32, at place) {
	streams.Weights{StreamWeights: k.node.Op.(graph.StreamWeights), Vectors: at.weights.Of(k.node).Vectors}.Apply(x)
}

// AddStreams adds to sum each of some streams under its weight. Those lie stride apart. scratch is as long as sum.
func AddStreams(sum, streams, weights []float32, stride int, scratch []float32) {
	for i := range len(streams) / len(sum) {
		simd.Affine(scratch, streams[i*len(sum):], 0, weights[i*stride])
		simd.Add(sum, scratch)
	}
}

type collapse struct{ node *graph.Node }

func (collapse) String() string { return "collapse" }

func (k collapse) row(r *Runner, x []float32, at place) {
	clear(x)
	all, weights := r.rowOf(k.node.Inputs[0], at.index), r.rowOf(k.node.Inputs[1], at.index)
	AddStreams(x, all, weights, 1, r.Scratch(at.thread, len(x)))
}

type expand struct{ node *graph.Node }

func (k expand) String() string { return lower.Describe("expand", k.node.Inputs[1]) }

func (k expand) row(r *Runner, x []float32, at place) {
	output, weights := r.rowOf(k.node.Inputs[1], at.index), r.rowOf(k.node.Inputs[2], at.index)
	scratch := r.Scratch(at.thread, len(x)+len(output))
	before := scratch[:copy(scratch, x)]
	for i := range graph.Streams {
		stream := x[i*len(output):][:len(output)]
		simd.Affine(stream, output, 0, weights[graph.OutputWeightsAt+i])
		AddStreams(stream, before, weights[graph.MixingWeightsAt+i:], graph.Streams, scratch[len(x):])
	}
}
