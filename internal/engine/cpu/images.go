package cpu

import (
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

// placeImages writes the rows of soft tokens over those that were looked up for them.
type placeImages struct{ node *graph.Node }

func (k placeImages) String() string { return lower.Describe("place images", k.node) }

func (k placeImages) run(r *Runner) {
	for _, given := range r.pass.Images {
		copy(r.Value(k.node)[given.Token*k.node.Width:], given.Rows)
	}
}

type standardize struct{ node *graph.Node }

func (standardize) String() string { return "standardize" }

func (k standardize) row(_ *Runner, x []float32, at place) {
	vectors := at.weights.Of(k.node).Vectors
	for i, bias := range vectors[0] {
		x[i] -= bias
	}
	for i, scale := range vectors[1] {
		x[i] *= scale
	}
}
