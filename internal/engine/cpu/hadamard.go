package cpu

import (
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

type hadamard struct{ node *graph.Node }

func (k hadamard) String() string { return lower.Describe("hadamard", k.node.Inputs...) }

func (k hadamard) row(_ *Runner, x []float32, _ place) { k.node.Op.(graph.Hadamard).Apply(x) }
